"""`backward_step(loss)` must equal `loss.backward(); step(); zero_grad()`."""

import contextlib
import copy
import types
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from talweg import optim
from tests.helpers import (
    OracleComparison,
    assert_bitwise_equal,
    clone_parameters,
    get_parameters,
    make_parameters,
)
from tests.optim.gradient_counts import count_gradients_at
from tests.oracles import OptimizerCase


class SharedWeightModel(nn.Module):
    """Calls `block` three times, ties the output layer to `embedding`, and uses `gate` only on request."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 6)
        self.gate = nn.Parameter(torch.ones(6))
        self.block = nn.Sequential(nn.Linear(6, 6), nn.Tanh())

    def forward(self, tokens, call_block, use_gate):
        hidden = self.block(self.embedding(tokens))
        hidden = call_block(self.block, hidden)
        hidden = call_block(self.block, hidden)
        if use_gate:
            hidden = hidden * self.gate
        logits = hidden @ self.embedding.weight.T
        return nn.functional.cross_entropy(logits, tokens)


BLOCK_CALLERS = {
    "direct": lambda block, inputs: block(inputs),
    "checkpoint": lambda block, inputs: checkpoint(block, inputs, use_reentrant=False),
    "reentrant_checkpoint": lambda block, inputs: checkpoint(block, inputs, use_reentrant=True),
}


def run_fused_step(optimizer, loss):
    optimizer.backward_step(loss)


def run_unfused_step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call_block", BLOCK_CALLERS.values(), ids=BLOCK_CALLERS.keys())
def test_backward_step_matches_separate_backward_and_step(call_block, dtype):
    initial_model = SharedWeightModel().to(dtype)

    def train_with(run_step):
        model = copy.deepcopy(initial_model)
        optimizer = optim.AdamW(model.parameters(), lr=0.05, ema_decay=0.5, state_dtype="8bit")
        scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.8)
        for step in range(5):
            if step == 3:  # Accumulate a gradient for `gate`, which is not in this step's loss graph.
                model(torch.arange(3), call_block, use_gate=True).backward()
            run_step(optimizer, model(torch.arange(step + 4), call_block, use_gate=step == 1))
            with warnings.catch_warnings(action="error"):  # The scheduler warns if it saw no step.
                scheduler.step()
        assert all(param.grad is None for param in model.parameters())
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_bitwise_equal(train_with(run_fused_step), train_with(run_unfused_step))


@pytest.mark.parametrize("saved_tensor_context", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize(
    "make_alias", [torch.Tensor.detach, lambda weight: nn.Parameter(weight.data)], ids=["detach", "parameter"]
)
def test_aliased_parameter_is_updated_after_backward_reads_the_alias(make_alias, saved_tensor_context):
    initial_params = make_parameters((4, 4), (4,))

    def train_with(run_step):
        params = clone_parameters(initial_params)
        matrix, vector = params
        with saved_tensor_context():
            optimizer = optim.SGD(params, lr=0.5)
            loss = (matrix @ (make_alias(matrix) @ vector).tanh()).sum()
        run_step(optimizer, loss)
        return params

    assert_bitwise_equal(train_with(run_fused_step), train_with(run_unfused_step))


def test_backward_step_frees_gradients_early_and_removes_its_hooks():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
    inputs = torch.ones(2, 3, requires_grad=True)
    live_gradient_counts = count_gradients_at(inputs, model[1:].parameters())
    optimizer = optim.Adam(model.parameters())
    optimizer.backward_step(model(inputs).sum())
    model(inputs).sum().backward()
    assert live_gradient_counts == [0, 6]


def test_failed_backward_step_removes_its_hooks():
    (param,) = make_parameters((3,))
    with pytest.raises(RuntimeError, match="scalar outputs"):
        optim.SGD([param]).backward_step(param * 2)
    param.sum().backward()
    assert param.grad is not None


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
def test_backward_step_rejects_options_that_need_the_global_norm(options):
    (param,) = make_parameters((3,))
    with pytest.raises(RuntimeError, match="cannot clip or skip"):
        optim.SGD([param], **options).backward_step(param.sum())
    assert param.grad is None


@pytest.mark.parametrize("clip_location", ["pre_hook", "overridden_step"])
def test_step_hook_and_overridden_step_see_all_gradients(clip_location):
    def clip_gradients(optimizer, *_):
        nn.utils.clip_grad_norm_(get_parameters(optimizer), 1.0)

    class ClippingSGD(optim.SGD):
        def step(self):
            clip_gradients(self)
            super().step()

    param = torch.zeros(1, requires_grad=True)
    if clip_location == "pre_hook":
        optimizer = optim.SGD([param], lr=1.0)
        optimizer.register_step_pre_hook(clip_gradients)
    else:
        optimizer = ClippingSGD([param], lr=1.0)
    optimizer.backward_step(100 * param.sum())
    assert param.item() == pytest.approx(-1)
    assert param.grad is None


def test_step_and_backward_step_share_state_after_failed_first_call():
    case = OptimizerCase("SGD", {"momentum": 0.9, "dampening": 0.5})
    comparison = OracleComparison(case, make_parameters((3,)))
    (param,) = comparison.params
    with pytest.raises(RuntimeError, match="scalar outputs"):
        comparison.optimizer.backward_step(param * 2)
    comparison.step_and_compare(3, make_gradient=torch.ones_like)

    comparison.optimizer.zero_grad()
    comparison.optimizer.backward_step(param.sum())
    comparison.reference.step()  # Its gradient is still all ones.
    comparison.assert_close()


def test_backward_step_runs_under_torch_compile():
    param = torch.zeros(2, requires_grad=True)
    optimizer = optim.SGD([param], lr=1.0)

    @torch.compile(backend="eager")
    def run_training_step():
        optimizer.backward_step((2 * param).sum())

    run_training_step()
    assert param.tolist() == [-2, -2]


def test_second_gradient_from_a_hook_is_included():
    first, second = make_parameters((3,), (3,))
    expected = second.detach() - 2

    def run_nested_backward(gradient):
        with torch.enable_grad():
            second.sum().backward()

    hidden = 2 * first
    hidden.register_hook(run_nested_backward)
    optim.SGD([first, second], lr=1).backward_step((hidden + second).sum())
    assert_bitwise_equal(second.detach(), expected)


def test_second_gradient_that_the_analysis_cannot_see_raises(monkeypatch):
    first, second = make_parameters((3,), (3,))
    # The analysis does not follow the globals of the standard library.
    monkeypatch.setattr(types, "auxiliary_loss", second.sum(), raising=False)
    hidden = 2 * first
    hidden.register_hook(lambda _: types.auxiliary_loss.backward())
    with pytest.raises(RuntimeError, match="a second gradient"):
        optim.SGD([first, second]).backward_step((hidden + second).sum())


def test_hook_with_a_captured_graph_does_not_get_a_partial_update():
    first, second = make_parameters((3,), (3,))
    expected = second.detach() - 2
    auxiliary_loss = second.sum()
    hidden = 2 * first
    hidden.register_hook(lambda _: auxiliary_loss.backward())
    optim.SGD([first, second], lr=1).backward_step((hidden + second).sum())
    assert_bitwise_equal(second.detach(), expected)
