"""Evaluation weights: averaged buffers, `eval_state_dict`, eval mode and interrupts."""

import copy
import itertools
import signal
import warnings
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from talweg import optim
from tests.helpers import assert_bitwise_equal, save_and_load

OPTIMIZERS = {
    "ema": (optim.AdamW, {"ema_decay": 0.8}),
    "reports": (optim.NAG, {}),
    "schedule-free": (optim.ScheduleFreeAdamW, {}),
    "schedule-free with ema": (optim.ScheduleFreeAdamW, {"ema_decay": 0.8, "ema_warmup": True}),
}
parametrize_optimizers = pytest.mark.parametrize("name", OPTIMIZERS)

pytestmark = pytest.mark.filterwarnings("ignore:the evaluation weights were used with BatchNorm")


def make_model(seed=0, **norm_options):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6, **norm_options), nn.Linear(6, 1))


def create_optimizer(name, model):
    optimizer_class, options = OPTIMIZERS[name]
    return optimizer_class(model, lr=0.05, **options)


def compute_loss(model, step):
    inputs = (torch.arange(32.0).view(8, 4) * (step + 1)).sin() + step / 4
    return (model(inputs.to(model[0].weight.dtype)) - 1).square().mean()


def train_model(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        compute_loss(model, step).backward()
        optimizer.step()
    return optimizer


def copy_state(model):
    return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("use_backward_step", [False, True])
def test_ema_with_warmup_matches_timm(use_backward_step, backend):
    timm_utils = pytest.importorskip("timm.utils")
    model = make_model()
    reference = timm_utils.ModelEmaV3(model, decay=0.8, use_warmup=True)
    optimizer = optim.AdamW(model, lr=0.05, ema_decay=0.8, ema_warmup=True, backend=backend)
    for step in range(1, 16):  # the warm-up reaches 0.8 at step 12
        if use_backward_step:
            optimizer.backward_step(compute_loss(model, step))
        else:
            train_model(model, optimizer, [step])
        reference.update(model, step)
        torch.testing.assert_close(optimizer.eval_state_dict(), reference.module.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_buffers_are_averaged_swapped_and_restored(dtype):
    model = make_model().to(dtype)
    optimizer = optim.SGD(model.parameters(), lr=0.05, ema_decay=0.5, module=model)
    means = []
    for step in range(3):
        train_model(model, optimizer, [step])
        means.append(model[1].running_mean.float().clone())
    training_state = copy_state(model)
    with optimizer.eval_weights():
        expected = 0.25 * means[0] + 0.25 * means[1] + 0.5 * means[2]
        torch.testing.assert_close(model[1].running_mean, expected.to(dtype))
        model[1].running_var.zero_()
    assert_bitwise_equal(model.state_dict(), training_state)


def test_constant_and_non_persistent_buffers_are_unchanged():
    model = make_model()
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    model.register_buffer("expanded", torch.ones(1).expand(3))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    optimizer = train_model(model, optim.SGD(model, ema_decay=0.5), range(2))
    model.cache.fill_(7)
    with optimizer.eval_weights():
        assert (model.mask.tolist(), model.cache.item()) == ([0, -torch.inf], 7)


def test_ema_follows_buffers_that_are_replaced_or_resized():
    model = make_model()
    model.register_buffer("replaced", torch.zeros(1))
    model.register_buffer("resized", torch.zeros(1))
    optimizer = train_model(model, optim.SGD(model, ema_decay=0.5), [0])
    model.replaced = torch.tensor([8.0])
    train_model(model, optimizer, [1])
    model.resized.resize_(2).fill_(3)
    state = train_model(model, optimizer, [2]).eval_state_dict()
    assert (state["replaced"].tolist(), state["resized"].tolist()) == ([6], [3, 3])


def test_skipped_step_does_not_advance_the_buffer_averages():
    model = make_model()
    optimizer = optim.SGD(model, ema_decay=0.5, ema_warmup=True, skip_nonfinite=True)
    expected = train_model(model, optimizer, range(2)).eval_state_dict()["1.running_mean"]
    (compute_loss(model, 2) * torch.nan).backward()
    optimizer.step()
    assert_bitwise_equal(optimizer.eval_state_dict()["1.running_mean"], expected)


@pytest.mark.parametrize("affine", [True, False])
def test_ema_without_the_module_raises_for_running_statistics(affine):
    model = make_model(affine=affine)
    optimizer = train_model(model, optim.AdamW(model.parameters(), ema_decay=0.5), range(2))
    expected = copy_state(model)
    for enter_evaluation in (optimizer.eval, optimizer.eval_weights().__enter__):
        with pytest.raises(RuntimeError, match=r"running statistics of BatchNorm1d.*module=model"):
            enter_evaluation()
    assert_bitwise_equal(model.state_dict(), expected)
    train_model(model, optimizer, [2])


def test_running_statistics_of_another_model_do_not_raise():
    other_model = make_model()
    model = make_model(track_running_stats=False)
    optimizer = train_model(model, optim.AdamW(model.parameters(), ema_decay=0.5), range(2))
    with optimizer.eval_weights():
        assert not torch.equal(model[0].weight, other_model[0].weight)


def evaluate_in_eval_mode(optimizer, evaluate):
    optimizer.eval()
    evaluate()
    optimizer.train()


def evaluate_in_block(optimizer, evaluate):
    with optimizer.eval_weights():
        evaluate()


def evaluate_and_export(optimizer, evaluate):
    optimizer.eval()
    evaluate()
    optimizer.eval_state_dict()


@pytest.mark.parametrize("run_evaluation", [evaluate_in_eval_mode, evaluate_in_block, evaluate_and_export])
@pytest.mark.parametrize("name", ["reports", "schedule-free", "schedule-free with ema"])
def test_reported_weights_warn_unless_statistics_are_measured_again(name, run_evaluation):
    model = make_model()
    optimizer = train_model(model, create_optimizer(name, model), range(4))
    with pytest.warns(UserWarning, match=r"update_bn\(loader, model\)"):
        run_evaluation(optimizer, lambda: None)
    optimizer.train()
    with warnings.catch_warnings(action="error"):
        run_evaluation(optimizer, lambda: optim.swa_utils.update_bn([torch.randn(8, 4)], model))


def test_statistics_that_match_the_evaluation_weights_do_not_warn():
    model = make_model()
    with warnings.catch_warnings(action="error"):
        train_model(model, create_optimizer("ema", model), range(3)).eval_state_dict()
        train_model(model, optim.ASGD(model), range(3)).eval_state_dict()  # averaging has not started
        model.eval()  # freezes the statistics
        train_model(model, create_optimizer("schedule-free", model), range(3)).eval_state_dict()


@parametrize_optimizers
def test_eval_state_dict_is_an_independent_copy(name):
    model = make_model()
    optimizer = train_model(model, create_optimizer(name, model), range(4))
    exported_states = [optimizer.eval_state_dict()]
    with optimizer.eval_weights():
        expected = copy_state(model)
        exported_states.append(optimizer.eval_state_dict())
    optimizer.eval()
    exported_states.append(optimizer.eval_state_dict())
    optimizer.train()
    assert not torch.equal(model[0].weight, expected["0.weight"])
    assert_bitwise_equal(exported_states, [expected] * 3)


@parametrize_optimizers
def test_module_that_holds_its_optimizer_can_be_copied(name):
    model = make_model()
    model.optimizer = train_model(model, create_optimizer(name, model), range(2))
    copied_model = copy.deepcopy(model)
    for entry in (model, copied_model):
        train_model(entry, entry.optimizer, [2])
    assert_bitwise_equal(copied_model.optimizer.eval_state_dict(), model.optimizer.eval_state_dict())


def test_eval_state_dict_without_the_module_raises():
    with pytest.raises(RuntimeError, match="needs the module"):
        optim.SGD(make_model().parameters()).eval_state_dict()


@parametrize_optimizers
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_checkpoint_from_either_mode_resumes_exactly(name, mode):
    expected_model = make_model()
    expected_optimizer = train_model(expected_model, create_optimizer(name, expected_model), range(7))
    model = make_model()
    optimizer = train_model(model, create_optimizer(name, model), range(4))
    getattr(optimizer, mode)()

    resumed_model = make_model(seed=1)
    resumed_optimizer = create_optimizer(name, resumed_model)
    resumed_optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    resumed_model.load_state_dict(model.state_dict())
    resumed_optimizer.train()
    train_model(resumed_model, resumed_optimizer, range(4, 7))
    assert_bitwise_equal(resumed_model.state_dict(), expected_model.state_dict())
    assert_bitwise_equal(resumed_optimizer.eval_state_dict(), expected_optimizer.eval_state_dict())
    assert resumed_optimizer.state_dict()["param_groups"] == expected_optimizer.state_dict()["param_groups"]


def test_eval_mode_checkpoint_resumes_without_ema_decay():
    model = make_model()
    optimizer = train_model(model, create_optimizer("schedule-free with ema", model), range(5))
    expected = copy_state(model)
    optimizer.eval()
    resumed_optimizer = optim.ScheduleFreeAdamW(model)
    resumed_optimizer.load_state_dict(optimizer.state_dict())
    resumed_optimizer.train()
    assert_bitwise_equal(model.state_dict(), expected)


@pytest.mark.parametrize("passes_module", [True, False])
def test_loaded_ema_is_evaluated_until_a_step_does_not_advance_it(passes_module):
    model = make_model()
    source = train_model(model, create_optimizer("ema", model), range(4))
    optimizer = optim.AdamW(model if passes_module else model.parameters())
    optimizer.load_state_dict(source.state_dict())
    if passes_module:
        assert_bitwise_equal(optimizer.eval_state_dict(), source.eval_state_dict())
    state = train_model(model, optimizer, [4]).state_dict()["state"]
    assert state[0].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("name", ["ema", "reports", "schedule-free"])
def test_weights_loaded_in_eval_mode_become_the_evaluation_weights(name):
    model = make_model()
    optimizer = train_model(model, create_optimizer(name, model), range(4))
    expected = make_model(seed=1).state_dict()
    optimizer.eval()
    model.load_state_dict(expected)
    optimizer.train()
    torch.testing.assert_close(optimizer.eval_state_dict(), expected)


def test_eval_mode_blocks_steps_only_if_there_are_evaluation_weights():
    model = make_model()
    optimizer = train_model(model, optim.AdamW(model), [0])
    optimizer.eval()
    train_model(model, optimizer, [1])
    optimizer = train_model(model, create_optimizer("ema", model), [0])
    train_mode_state = copy.deepcopy(optimizer.state_dict())
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        optimizer.step()
    optimizer.load_state_dict(train_mode_state)
    train_model(model, optimizer, [1])


@pytest.mark.cpu
def test_swap_inside_autocast_does_not_use_cached_weights():
    model = make_model()
    optimizer = train_model(model, create_optimizer("ema", model), range(4))
    model.eval()
    with torch.autocast("cpu"), optimizer.eval_weights():
        expected = compute_loss(model, 0)
    with torch.autocast("cpu"):
        training_loss = compute_loss(model, 0)
        with optimizer.eval_weights():
            assert compute_loss(model, 0) == expected
        assert compute_loss(model, 0) == training_loss != expected


class InterruptAtCall(TorchFunctionMode):
    """Sends SIGINT to this process after the torch call with index `call_index`."""

    def __init__(self, call_index):
        super().__init__()
        self.remaining_call_count = call_index

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.remaining_call_count -= 1
            if self.remaining_call_count == -1:
                signal.raise_signal(signal.SIGINT)
        return result


@pytest.fixture
def default_sigint_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("operation", ["eval_weights", "eval", "train"])
def test_interrupted_swap_preserves_the_training_weights(operation):
    model = make_model()
    optimizer = train_model(model, create_optimizer("schedule-free with ema", model), range(4))
    expected = copy_state(model)
    for call_index in itertools.count(step=3):
        if operation == "train":
            optimizer.eval()
        interrupt = InterruptAtCall(call_index)
        with suppress(KeyboardInterrupt), interrupt:
            if operation == "eval_weights":
                with optimizer.eval_weights():
                    pass
            else:
                getattr(optimizer, operation)()
            assert interrupt.remaining_call_count >= 0, "the interrupt was lost"
        optimizer.train()
        assert_bitwise_equal(model.state_dict(), expected)
        if interrupt.remaining_call_count >= 0:
            break
    assert call_index > 0


def test_get_norms_is_keyed_by_parameter_name():
    model = make_model()
    model[2].bias.requires_grad_(False)
    optimizer = optim.SGD(model, lr=0.5, track_norms=True)
    norms = train_model(model, optimizer, [0]).get_norms()
    gradient_norm = model[0].weight.grad.norm().item()
    assert norms.keys() == {"0.weight", "1.weight", "1.bias", "2.weight"}
    assert tuple(norms["0.weight"]) == pytest.approx(
        (gradient_norm, 0.5 * gradient_norm, model[0].weight.norm().item()), rel=1e-4
    )
    unnamed_optimizer = train_model(model, optim.SGD([model[0].weight], track_norms=True), [0])
    assert unnamed_optimizer.get_norms().keys() == {0}
    with pytest.raises(RuntimeError, match="track_norms=True"):
        optim.SGD(model).get_norms()
