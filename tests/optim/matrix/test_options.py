"""The common options and torch's schedulers, on a whole model under a matrix rule."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from talweg import optim
from tests.helpers import assert_bitwise_equal
from tests.optim.matrix.reference import (
    compute_relative_error,
    make_language_model,
    parametrize_matrix_classes,
    run_model_steps,
)

pytestmark = parametrize_matrix_classes
assert_close = partial(torch.testing.assert_close, rtol=1e-8, atol=1e-8)


def train_new_model(cls, before_step=None, dtype=torch.float64, **options):
    """Return the parameters after four steps. `before_step` receives the model."""
    model = make_language_model(dtype)
    return run_model_steps(
        model, cls(model, lr=0.1, **options), before_step=before_step and partial(before_step, model)
    )


def test_clipping_covers_the_whole_model(cls, backend):
    expected = train_new_model(cls, lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5))
    assert_close(train_new_model(cls, max_grad_norm=0.5, backend=backend), expected)


def test_maximize_negates_the_gradient(cls):
    expected = train_new_model(cls, lambda model: [param.grad.neg_() for param in model.parameters()])
    assert_close(train_new_model(cls, maximize=True), expected)


@pytest.mark.parametrize("layer_index", [0, 1], ids=["embedding", "matrix"])
def test_nonfinite_gradient_skips_the_whole_step(cls, layer_index):
    model = make_language_model()
    optimizer = cls(model, lr=0.1, skip_nonfinite=True)

    def corrupt_gradient():
        model[layer_index].weight.grad[0, 0] = math.nan

    for seed in range(4):
        run_model_steps(model, optimizer, [seed], corrupt_gradient)
        actual = run_model_steps(model, optimizer, [seed])
    assert optimizer.skipped_steps == 4
    assert_close(actual, train_new_model(cls))


def test_ema_and_norms_follow_the_weights(cls):
    model = make_language_model()
    optimizer = cls(model, lr=0.1, ema_decay=0.75, track_norms=True)
    expected_ema = copy.deepcopy(model.state_dict())
    for seed in range(3):
        previous = copy.deepcopy(model.state_dict())
        run_model_steps(model, optimizer, [seed])
        for name, param in model.named_parameters():
            expected_ema[name].lerp_(param.detach(), 0.25)
            norms = optimizer.get_norms()[name]
            expected_norms = [value.norm().item() for value in (param.grad, param - previous[name], param)]
            assert [norms.gradient, norms.update, norms.weight] == pytest.approx(expected_norms)
    assert_close(optimizer.eval_state_dict(), expected_ema)


def test_cautious_weight_decay_follows_the_sign_of_the_update(cls):
    models = [make_language_model() for _ in range(2)]
    optimizers = [cls(model, lr=0.1, weight_decay=0, cautious_weight_decay=True) for model in models]
    for model, optimizer in zip(models, optimizers):
        previous = copy.deepcopy(run_model_steps(model, optimizer, [0]))
    for group in optimizers[1].param_groups:
        group["weight_decay"] = 0.5
    undecayed, actual = (run_model_steps(*pair, [1]) for pair in zip(models, optimizers))
    expected = [new - 0.05 * old * ((old - new) * old >= 0) for old, new in zip(previous, undecayed)]
    assert_close(actual, expected)


@pytest.mark.parametrize(("state_dtype", "tolerance"), [(torch.bfloat16, 0.05), ("8bit", 0.3)])
def test_compressed_momentum_stays_near_float32(cls, state_dtype, tolerance):
    model, initial_model = make_language_model(torch.float32), make_language_model(torch.float32)
    optimizer = cls(model, lr=0.1, state_dtype=state_dtype)
    actual = run_model_steps(model, optimizer)
    momentum = optimizer.state[model[1].weight]["exp_avg" if cls is optim.SOAP else "momentum_buffer"]
    assert momentum.itemsize == (1 if state_dtype == "8bit" else 2)
    for param, expected, initial in zip(
        actual, train_new_model(cls, dtype=torch.float32), initial_model.parameters()
    ):
        assert compute_relative_error(param - initial, expected - initial) < tolerance


def test_backward_step_matches_step(cls):
    models = [make_language_model() for _ in range(2)]
    optimizers = [cls(model) for model in models]
    for _ in range(3):
        losses = [model(torch.arange(11)).square().mean() for model in models]
        optimizers[0].backward_step(losses[0])
        losses[1].backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
    assert_close(models[0].state_dict(), models[1].state_dict())


def test_one_cycle_schedule_sets_lr_and_momentum(cls):
    model, reference_model = make_language_model(), make_language_model()
    optimizer = cls(model)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    key = "betas" if cls is optim.SOAP else "momentum"
    values = set()
    for seed in range(4):
        group = optimizer.param_groups[0]
        values.add(group[key])
        # A new optimizer has cached nothing from earlier steps.
        reference = cls(reference_model, lr=group["lr"], **{key: group[key]})
        if seed:
            reference.load_state_dict(optimizer.state_dict())
        assert_bitwise_equal(
            run_model_steps(model, optimizer, [seed]), run_model_steps(reference_model, reference, [seed])
        )
        scheduler.step()
    assert len(values) == 4
    assert optimizer.plan().builds == 1


def test_pickled_optimizer_continues_exactly(cls):
    model = make_language_model()
    optimizer = cls(model)
    run_model_steps(model, optimizer)
    copied_model, copied_optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    assert_bitwise_equal(run_model_steps(copied_model, copied_optimizer), run_model_steps(model, optimizer))


def test_tensor_lr_matches_float(cls):
    model = make_language_model()
    optimizer = cls(model, lr=torch.tensor(0.1, dtype=torch.float64))
    assert_close(run_model_steps(model, optimizer), train_new_model(cls))


def test_sparse_embedding_gradient_matches_dense(cls):
    def make_gradient_sparse(model):
        model[0].weight.grad = model[0].weight.grad.to_sparse(1)

    assert_close(train_new_model(cls, make_gradient_sparse), train_new_model(cls))
