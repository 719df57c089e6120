"""`examples/train_sharded.py`, launched with torchrun."""

import re

import pytest
import torch

from examples import train_sharded
from tests.integration.worker_pool import GLOO_INTERFACE_VARIABLE
from tests.subprocesses import run_python

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def compute_reference_norm(step_count):
    """Train the example's model in one process with torch's AdamW, and return the last gradient norm."""
    model = train_sharded.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, step_count + 1):
        inputs, targets = train_sharded.make_batch(step)
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return norm.item()


def test_sharded_example_matches_single_process_torch_adamw(tmp_path):
    environment = dict([GLOO_INTERFACE_VARIABLE], CUDA_VISIBLE_DEVICES="")
    output = run_python(
        *TORCHRUN, train_sharded.__file__, "--steps=5", f"--checkpoint={tmp_path}", **environment
    )
    printed_norm = float(re.search(r"norm (\S+)", output)[1])
    assert printed_norm == pytest.approx(compute_reference_norm(step_count=5), abs=1e-4)
    assert "llvm: 6 tensors" in output
    assert (tmp_path / "5/.metadata").exists()
