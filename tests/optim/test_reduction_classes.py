"""The arguments, common options and checkpoints of the classes in `tests.reduction_oracles`."""

import inspect
import pickle

import pytest
import torch

from talweg import optim
from tests.helpers import (
    assert_bitwise_equal,
    assert_close_in_float64,
    clone_parameters,
    get_parameters,
    make_parameters,
    run_steps,
    save_and_load,
)
from tests.reduction_oracles import (
    ORACLE_CASES,
    ORACLES,
    clip_gradients,
    import_oracle,
    parametrize_oracle_classes,
)

SHAPES = [(37,), (11, 19)]


@pytest.mark.parametrize("class_name", ORACLES)
def test_arguments_and_defaults_match_oracle(class_name):
    actual = inspect.signature(getattr(optim, class_name)).parameters
    expected = inspect.signature(import_oracle(class_name)).parameters
    named = [argument for argument in expected.values() if argument.kind is not argument.VAR_KEYWORD]
    for argument, expected_argument in zip(actual.values(), named):
        assert (argument.name, argument.kind) == (expected_argument.name, expected_argument.kind)
        assert expected_argument.default in (argument.default, argument.empty)
    assert len(actual) >= len(named)


@pytest.mark.parametrize(
    ("class_name", "options", "message"),
    [
        ("ASGD", {"cautious_weight_decay": True}, "needs decoupled weight decay"),
        ("Adam", {"cautious_weight_decay": True}, "needs decoupled weight decay"),
        ("SparseAdam", {"cautious_weight_decay": True}, "needs decoupled weight decay"),
        ("AdEMAMix", {"cautious_weight_decay": True}, "pass weight_decouple=True"),
        ("Prodigy", {"cautious_weight_decay": True, "decouple": False}, "pass decouple=True"),
        ("SparseAdam", {"ema_decay": 0.9}, "ema_decay=0.9 needs every entry"),
        ("SparseAdam", {"track_norms": True}, "track_norms=True needs every entry"),
        ("SparseAdam", {"state_dtype": "8bit"}, "state_dtype='8bit' needs every entry"),
        ("LAMB", {"ema_warmup": True}, "needs ema_decay"),
        ("LAMB", {"differentiable": True}, "differentiable=True"),
        ("Prodigy", {"differentiable": True}, "differentiable=True"),
        ("Prodigy", {"slice_p": 11}, "slice_p must be 1, got 11"),
        ("Prodigy", {"d0": 0}, "d0 must be in"),
        ("StableAdamW", {"gradient_release": True}, "backward_step"),
        ("AdEMAMix", {"betas": (0.9, 0.999)}, "betas must be 3 numbers"),
        ("Adafactor", {"d": 0.5}, "d must be in"),
        ("Adafactor", {"eps": 1e-8}, "eps must be a pair"),
    ],
)
def test_invalid_option_raises_at_construction(class_name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, class_name)(make_parameters((1,)), **options)


@parametrize_oracle_classes
def test_common_options_match_oracle_with_separate_clipping_and_averaging(case):
    params = make_parameters(*SHAPES, dtype=torch.float64)
    reference_params = clone_parameters(params)
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.5, "track_norms": True}
    optimizer = case.create_optimizer(params, **options)
    reference = case.create_reference(reference_params)
    averages = [param.detach().clone() for param in params]
    for _ in range(4):
        for param in params:
            param.grad = torch.full_like(param, torch.nan)
        optimizer.step()

        previous = params[1].detach().clone()
        for param, reference_param in zip(params, reference_params):
            param.grad = torch.randn_like(param)
            reference_param.grad = param.grad.clone()
        if case.name != "LAMB":  # whose reference clips
            clip_gradients(reference_params, 1.0)
        optimizer.step()
        reference.step()
        for average, param in zip(averages, reference_params):
            average.lerp_(reference.state[param].get("ax", param.detach()), 0.5)

    tolerance = 1e-7 if case.name == "ASGD" else 1e-12  # torch stores its `eta` in float32
    torch.testing.assert_close(params, reference_params, rtol=tolerance, atol=tolerance)
    assert optimizer.skipped_steps == 4
    expected_norms = [value.norm().item() for value in (params[1].grad, params[1] - previous, params[1])]
    assert list(optimizer.get_norms()[1]) == pytest.approx(expected_norms)
    with optimizer.eval_weights():
        torch.testing.assert_close(params, averages, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("AdamW", {}),
        ("Lion", {}),
        ("ScheduleFreeAdamW", {}),
        ("Adafactor", {}),
        ("LAMB", {"decoupled_decay": True, "trust_clip": True, "always_adapt": True}),
        ("StableAdamW", {}),
        ("Prodigy", {"d0": 1.0}),
        ("AdEMAMix", {"weight_decouple": True}),
    ],
)
def test_cautious_decay_shrinks_only_weights_that_the_update_shrinks(class_name, options):
    def take_step(**decay_options):
        param = torch.tensor([2.0, -2.0, 2.0, -2.0], dtype=torch.float64, requires_grad=True)
        optimizer = getattr(optim, class_name)([param], lr=0.1, **options, **decay_options)
        param.grad = torch.tensor([1.0, -1.0, -1.0, 1.0], dtype=torch.float64)
        optimizer.step()
        return param.detach()

    decayed, undecayed = take_step(weight_decay=0.5), take_step(weight_decay=0.0)
    assert (decayed - undecayed).abs().min() > 0.05
    expected = torch.cat([decayed[:2], undecayed[2:]])
    assert_close_in_float64(take_step(weight_decay=0.5, cautious_weight_decay=True), expected)


@parametrize_oracle_classes
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.float32, {"state_dtype": "8bit"}), (torch.bfloat16, {})],
    ids=["float32", "8bit", "bfloat16"],
)
def test_checkpoint_and_pickle_resume_exactly(case, dtype, options):
    optimizer = run_steps(case.create_optimizer(make_parameters(*SHAPES, dtype=dtype), **options), 3)
    resumed = case.create_optimizer(clone_parameters(get_parameters(optimizer)), **options)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    unpickled = pickle.loads(pickle.dumps(optimizer))

    expected = get_parameters(run_steps(optimizer, 3, seed=1))
    assert all(param.isfinite().all() for param in expected)
    for other in (resumed, unpickled):
        assert_bitwise_equal(get_parameters(run_steps(other, 3, seed=1)), expected)
        assert_bitwise_equal(other.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("case", ORACLE_CASES, ids=str)
def test_oracle_checkpoint_continues_as_oracle_does(case):
    reference_params = [*make_parameters(*SHAPES, dtype=torch.float64), torch.zeros(3, dtype=torch.float64)]
    reference = run_steps(case.create_reference(reference_params), 3)
    params = clone_parameters(reference_params)
    optimizer = case.create_optimizer(params, lr=0.5)
    optimizer.load_state_dict(save_and_load(reference.state_dict()))

    run_steps(optimizer, 3, seed=1)
    run_steps(reference, 3, seed=1)
    tolerance = 1e-7 if case.name == "ASGD" else 1e-12  # torch stores its `eta` in float32
    torch.testing.assert_close(params, reference_params, rtol=tolerance, atol=tolerance)


def step_on_rows(optimizer, row_lists):
    """Step an embedding table on one sparse gradient per list of rows."""
    (table,) = get_parameters(optimizer)
    for rows in row_lists:
        optimizer.zero_grad()
        indices = torch.tensor(rows, dtype=torch.int64)
        torch.nn.functional.embedding(indices, table, sparse=True).sin().sum().backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.1, "maximize": True}])
def test_sparse_adam_matches_torch_and_exchanges_checkpoints_with_it(dtype, options):
    tolerance = 1e-12 if dtype == torch.float64 else 1e-6
    params = make_parameters((6, 4), dtype=dtype)
    reference_params = clone_parameters(params)
    optimizer = optim.SparseAdam(params, **options)
    reference = torch.optim.SparseAdam(reference_params, **options)
    for _ in range(2):
        step_on_rows(optimizer, [[0, 2, 2], [], [1, 2], [5]])
        step_on_rows(reference, [[0, 2, 2], [], [1, 2], [5]])
        torch.testing.assert_close(params, reference_params, rtol=tolerance, atol=tolerance)
        saved = save_and_load(optimizer.state_dict())
        optimizer.load_state_dict(save_and_load(reference.state_dict()))
        reference.load_state_dict(saved)


def test_sparse_adam_treats_dense_gradient_as_listing_every_entry(backend):
    params = make_parameters((6, 4), dtype=torch.float64)
    reference_params = clone_parameters(params)
    optimizer = optim.SparseAdam(params, eps=0.1, backend=backend)
    reference = torch.optim.SparseAdam(reference_params, eps=0.1)
    for _ in range(3):
        params[0].grad = torch.randn_like(params[0])
        reference_params[0].grad = params[0].grad.to_sparse()
        optimizer.step()
        reference.step()
    assert_close_in_float64(params, reference_params)
