"""Distributed checkpoints of the classes that talweg 0.1.0 forwarded to torch.optim."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

from talweg import optim
from tests.helpers import run_steps

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def get_checkpoint(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


# talweg's Muon has more keys than torch's. It also iterates in float32, where torch's uses bfloat16.
@pytest.mark.parametrize(
    ("class_name", "allow_partial_load", "tolerance"),
    [("Adafactor", False, 1e-6), ("ASGD", False, 1e-6), ("Muon", True, 1e-3)],
)
def test_checkpoint_of_the_torch_class_resumes(class_name, allow_partial_load, tolerance, tmp_path):
    model, resumed_model = (nn.Linear(12, 8, bias=False) for _ in range(2))
    optimizer = run_steps(getattr(torch.optim, class_name)(model.parameters(), lr=0.02), 3)
    dcp.save(get_checkpoint(model, optimizer), checkpoint_id=tmp_path)

    resumed = getattr(optim, class_name)(resumed_model.parameters())
    checkpoint = get_checkpoint(resumed_model, resumed)
    dcp.load(
        checkpoint,
        checkpoint_id=tmp_path,
        planner=dcp.DefaultLoadPlanner(allow_partial_load=allow_partial_load),
    )
    set_state_dict(
        resumed_model, resumed, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"]
    )

    run_steps(optimizer, 2, seed=1)
    run_steps(resumed, 2, seed=1)
    assert_close(resumed_model.weight, model.weight, atol=tolerance, rtol=0)
    saved_state = optimizer.state[model.weight]
    assert_close(
        {key: resumed.state[resumed_model.weight][key] for key in saved_state},
        saved_state,
        check_dtype=False,
        atol=1e-5,
        rtol=1e-5,
    )
