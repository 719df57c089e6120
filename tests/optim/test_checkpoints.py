"""`state_dict` and `load_state_dict`: with torch.optim, between state formats, and from released versions."""

import copy
from pathlib import Path

import pytest
import torch
from torch.nn import Parameter

from talweg import optim
from tests.checkpoints.write import make_model, train_model
from tests.helpers import (
    ADAM,
    OracleComparison,
    assert_bitwise_equal,
    clone_parameters,
    make_parameters,
    parametrize_classes,
    run_steps,
    save_and_load,
)
from tests.oracles import CASES, OptimizerCase

RELEASED_CHECKPOINTS = sorted((Path(__file__).parents[1] / "checkpoints").glob("*.pt"))

# The largest relative error of storing a float32 value, for each `state_dtype`.
STATE_DTYPE_ERRORS = {None: 0.0, torch.bfloat16: 1 / 256, "8bit": 1 / 15}


@pytest.mark.parametrize("case", [case for case in CASES if case.formula is None], ids=str)
def test_checkpoint_round_trips_through_torch_optimizer(case):
    comparison = OracleComparison(case, make_parameters((4, 3), (5,))).step_and_compare(2)
    for create_optimizer in (case.create_reference, case.create_optimizer):
        checkpoint = save_and_load(comparison.optimizer.state_dict())
        comparison.optimizer = create_optimizer(comparison.params)
        comparison.optimizer.load_state_dict(checkpoint)
        comparison.step_and_compare(2)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {}),
        (torch.float32, {}),
        (torch.float16, {}),
        (torch.complex64, {}),
        (torch.bfloat16, {"ema_decay": 0.9}),
        (torch.bfloat16, {"state_dtype": "8bit", "master_weights": True}),
    ],
    ids=str,
)
@parametrize_classes
def test_resumed_run_is_bitwise_identical(case, dtype, options):
    params = [*make_parameters((130,), dtype=dtype), Parameter(torch.randn(30, 7, dtype=dtype).T)]
    optimizer = run_steps(case.create_optimizer(params, **options), 3)
    resumed_params = clone_parameters(params)
    resumed_optimizer = case.create_optimizer(resumed_params, **options)
    resumed_optimizer.load_state_dict(save_and_load(optimizer.state_dict()))

    run_steps(optimizer, 3, seed=1)
    run_steps(resumed_optimizer, 3, seed=1)
    assert_bitwise_equal(resumed_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert_bitwise_equal(resumed_params, params)


@pytest.mark.parametrize("target_dtype", STATE_DTYPE_ERRORS, ids=str)
@pytest.mark.parametrize("source_dtype", STATE_DTYPE_ERRORS, ids=str)
def test_load_converts_between_state_dtypes_and_memory_layouts(source_dtype, target_dtype):
    # The shapes are equal and the strides differ, so reversing the list changes the layout at each index.
    params = [Parameter(torch.randn(30, 7).T), *make_parameters((7, 30))]
    expected = run_steps(torch.optim.Adam(clone_parameters(params)), 3).state_dict()

    checkpoint = expected
    for state_dtype, ordered_params in [(source_dtype, params), (target_dtype, params[::-1]), (None, params)]:
        optimizer = optim.Adam(ordered_params, state_dtype=state_dtype)
        optimizer.load_state_dict(save_and_load(checkpoint))
        assert optimizer.param_groups[0].get("state_dtype") == state_dtype
        checkpoint = optimizer.state_dict()

    tolerance = max(STATE_DTYPE_ERRORS[source_dtype], STATE_DTYPE_ERRORS[target_dtype])
    torch.testing.assert_close(
        checkpoint["state"], expected["state"], rtol=tolerance, atol=tolerance * 1e-4, check_dtype=False
    )


def test_load_restores_hyperparameters_and_keeps_constructor_options():
    (param,) = make_parameters((70,))
    checkpoint = run_steps(optim.Adam([param], lr=0.25, skip_nonfinite=True), 1).state_dict()
    optimizer = optim.AdamW([param], max_grad_norm=0.5, ema_decay=0.0, backend="eager")
    optimizer.load_state_dict(checkpoint)
    run_steps(optimizer, 1)

    group = optimizer.param_groups[0]
    assert group["lr"] == 0.25
    assert group["max_grad_norm"] == 0.5
    assert group["decoupled_weight_decay"] is True
    assert "skip_nonfinite" not in group
    assert optimizer.plan().backends == {"eager"}
    torch.testing.assert_close(optimizer.state[param]["ema"], param.data)


def test_ema_missing_from_checkpoint_is_initialized_at_next_step():
    (param,) = make_parameters((4,))
    checkpoint = run_steps(torch.optim.Adam(clone_parameters([param])), 1).state_dict()
    optimizer = optim.Adam([param], ema_decay=1.0)
    optimizer.load_state_dict(checkpoint)
    param.data.fill_(7)  # The model's weights may be loaded after the optimizer's state.
    run_steps(optimizer, 1)
    assert optimizer.state[param]["ema"].tolist() == [7] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_load_keeps_float32_state_for_16_bit_parameters(dtype):
    checkpoint = run_steps(torch.optim.Adam(make_parameters((9,))), 2).state_dict()
    (param,) = make_parameters((9,), dtype=dtype)
    optimizer = optim.Adam([param])
    optimizer.load_state_dict(checkpoint)
    assert_bitwise_equal(optimizer.state[param]["exp_avg_sq"], checkpoint["state"][0]["exp_avg_sq"])
    run_steps(optimizer, 1)
    assert optimizer.state[param]["exp_avg_sq"].dtype == torch.float32


def test_load_copies_tensors_and_preserves_unknown_keys():
    checkpoint = run_steps(optim.Adam(make_parameters((9,))), 1).state_dict()
    checkpoint["state"]["epoch"] = 3
    saved_state = checkpoint["state"][0]
    saved_state["mask"] = torch.ones(2)
    original_tensors = copy.deepcopy(saved_state)
    saved_state["note"] = "text"

    optimizer = optim.Adam(make_parameters((9,)))
    optimizer.load_state_dict(checkpoint)
    loaded_states = run_steps(optimizer, 1).state_dict()["state"]
    assert loaded_states["epoch"] == 3
    assert loaded_states[0]["note"] == "text"

    loaded_states[0]["mask"].zero_()
    assert checkpoint["state"][0].pop("note") == "text"
    assert_bitwise_equal(checkpoint["state"][0], original_tensors)


def test_old_torch_checkpoint_with_int_step_and_missing_group_keys_loads():
    comparison = OracleComparison(ADAM, make_parameters((5,))).step_and_compare(2)
    checkpoint = save_and_load(comparison.optimizer.state_dict())
    checkpoint["state"][0]["step"] = 2
    checkpoint["param_groups"] = [
        {"params": [0], "lr": 0.05, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    ]
    comparison.optimizer.load_state_dict(checkpoint)
    comparison.step_and_compare(2)


def test_old_torch_checkpoint_with_none_momentum_buffer_loads():
    case = OptimizerCase("SGD", {"momentum": 0.9, "dampening": 0.5})
    comparison = OracleComparison(case, make_parameters((5,)))
    checkpoint = comparison.optimizer.state_dict()
    checkpoint["state"] = {0: {"momentum_buffer": None}}
    comparison.optimizer.load_state_dict(checkpoint)
    comparison.step_and_compare(2)


def test_step_count_increments_beyond_float32_integer_range():
    optimizer = run_steps(optim.Adam(make_parameters((2,))), 1)
    checkpoint = optimizer.state_dict()
    checkpoint["state"][0]["step"] = torch.tensor(2.0**24)
    optimizer.load_state_dict(checkpoint)
    run_steps(optimizer, 3)
    assert optimizer.state_dict()["state"][0]["step"].item() == 2**24 + 3


def assert_load_raises_and_changes_nothing(checkpoint, message):
    """Load `checkpoint` into an NAdam over parameters 'a' of shape (4,) and 'b' of shape (3, 2)."""
    optimizer = run_steps(optim.NAdam(zip("ab", make_parameters((4,), (3, 2))), lr=0.5), 2)
    expected = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_bitwise_equal(optimizer.state_dict()["state"], expected["state"])
    assert optimizer.state_dict()["param_groups"] == expected["param_groups"]


@pytest.mark.parametrize(
    ("create_source_optimizer", "message"),
    [
        (
            lambda params: optim.NAdam([params[0], *make_parameters((2, 3))]),
            r"'b' has shape \(3, 2\), but its state 'exp_avg'",
        ),
        (lambda params: optim.NAdam(params, form="ruder"), "'a' was saved with form='ruder'"),
        (lambda params: optim.Adam(params), "'a' was saved by another kind of optimizer"),
        (lambda params: optim.NAdam(params[:1]), "doesn't match the size of optimizer's group"),
        (
            lambda params: optim.NAdam([{"params": param} for param in params]),
            "different number of parameter groups",
        ),
    ],
    ids=["shape", "form", "rule", "group_size", "group_count"],
)
def test_mismatched_checkpoint_raises_and_changes_nothing(create_source_optimizer, message):
    source_optimizer = run_steps(create_source_optimizer(make_parameters((4,), (3, 2))), 1)
    assert_load_raises_and_changes_nothing(source_optimizer.state_dict(), message)


def test_8_bit_checkpoint_without_scales_raises_and_changes_nothing():
    params = make_parameters((4,), (3, 2))
    source_optimizer = run_steps(optim.NAdam(params, state_dtype="8bit"), 1)
    del source_optimizer.state[params[1]]["exp_avg_scales"]
    assert_load_raises_and_changes_nothing(source_optimizer.state_dict(), "without the 'exp_avg_scales'")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=["as saved", "cast by torch.optim"])
def test_8_bit_checkpoint_whose_saved_scales_were_removed_raises(dtype):
    checkpoint = run_steps(optim.NAdam(make_parameters((4,), (3, 2)), state_dtype="8bit"), 1).state_dict()
    state = checkpoint["state"][1]
    state["exp_avg_codes"] = state["exp_avg_codes"].to(dtype)
    del state["exp_avg_scales"]
    assert_load_raises_and_changes_nothing(checkpoint, "parameter 'b' .* without the 'exp_avg_scales'")


def assert_module_record_resumes(record):
    model = make_model()
    optimizer = getattr(optim, record["class"])(model, **record["options"])
    model.load_state_dict(record["model"])
    optimizer.load_state_dict(record["saved"])
    assert_bitwise_equal(optimizer.state_dict()["state"], record["saved"]["state"])
    optimizer.train()
    train_model(model, optimizer, 1)
    torch.testing.assert_close(model.state_dict(), record["next"])
    torch.testing.assert_close(optimizer.eval_state_dict(), record["next_eval"])


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:the evaluation weights were used with BatchNorm")
@pytest.mark.parametrize("path", RELEASED_CHECKPOINTS, ids=lambda path: path.stem)
def test_released_checkpoint_loads_unchanged_and_resumes(path):
    """See `tests/checkpoints/write.py` for the keys of a record."""
    for record in torch.load(path, weights_only=True):
        if "model" in record:
            assert_module_record_resumes(record)
            continue
        params = clone_parameters(record["weights"])
        optimizer = getattr(optim, record["class"])(params, **record["options"])
        optimizer.load_state_dict(record["saved"])
        assert_bitwise_equal(optimizer.state_dict()["state"], record["saved"]["state"])

        for param, gradient in zip(params, record["gradients"]):
            param.grad = gradient
        optimizer.step()
        torch.testing.assert_close([param.data for param in params], record["next"])


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, {}), (torch.float32, {"skip_nonfinite": True})], ids=str
)
def test_momentum_buffer_without_step_count_is_not_reinitialized(dtype, options):
    """With these options talweg's SGD stores a step count, which torch's checkpoint lacks."""
    (param,) = make_parameters((3,), dtype=dtype)
    checkpoint = torch.optim.SGD([param], momentum=0.5).state_dict()
    checkpoint["state"] = {0: {"momentum_buffer": torch.full_like(param, 8)}}
    optimizer = optim.SGD([param], **options)
    optimizer.load_state_dict(checkpoint)
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].tolist() == [0.5 * 8 + 1] * 3


@pytest.mark.parametrize("case", CASES, ids=str)
def test_load_preserves_state_dtypes_of_bfloat16_parameters(case):
    optimizer = run_steps(case.create_optimizer(make_parameters((3,), dtype=torch.bfloat16)), 1)
    checkpoint = save_and_load(optimizer.state_dict())
    optimizer.load_state_dict(checkpoint)
    assert_bitwise_equal(optimizer.state_dict()["state"], checkpoint["state"])


@pytest.mark.parametrize(("source_class", "target_class"), [("AdamW", "Lion"), ("NAdam", "Adam")])
def test_checkpoint_with_state_keys_of_another_rule_raises(source_class, target_class):
    checkpoint = run_steps(getattr(optim, source_class)(make_parameters((2,))), 1).state_dict()
    optimizer = getattr(optim, target_class)(make_parameters((2,)))
    with pytest.raises(ValueError, match="parameter 0 was saved by another kind of optimizer"):
        optimizer.load_state_dict(checkpoint)


def test_8_bit_state_round_trips_through_torch_optimizer():
    params = make_parameters((70,))
    optimizer = run_steps(optim.Adam(params, state_dtype="8bit"), 2)
    checkpoint = optimizer.state_dict()
    torch_optimizer = torch.optim.Adam(params)
    torch_optimizer.load_state_dict(checkpoint)
    optimizer.load_state_dict(torch_optimizer.state_dict())
    assert_bitwise_equal(optimizer.state_dict()["state"], checkpoint["state"])


def test_state_loads_before_lazy_parameter_is_materialized():
    checkpoint = run_steps(torch.optim.Adam(torch.nn.Linear(3, 2).parameters()), 2).state_dict()
    lazy_layer = torch.nn.LazyLinear(2)
    unused_layer = torch.nn.LazyLinear(2)
    optimizer = optim.Adam(lazy_layer.parameters())
    optimizer.load_state_dict(checkpoint)
    optimizer.add_param_group({"params": unused_layer.parameters()})

    lazy_layer(torch.ones(3)).sum().backward()
    optimizer.step()
    assert optimizer.state[lazy_layer.weight]["step"] == 3
    assert "is lazy" in optimizer.plan()


def test_each_of_many_equal_parameters_loads_its_own_state():
    params = make_parameters(*[(4, 6)] * 5)
    state_dict = run_steps(torch.optim.Adam(clone_parameters(params)), 2).state_dict()
    saved_states = state_dict["state"]
    saved_states[2]["exp_avg"] = saved_states[2]["exp_avg"].T.contiguous().T
    saved_states[3]["exp_avg_sq"] = saved_states[3]["exp_avg_sq"].double()
    optimizer = optim.Adam(params)
    optimizer.load_state_dict(state_dict)
    for param, saved in zip(params, saved_states.values()):
        state = optimizer.state[param]
        torch.testing.assert_close(state, saved, rtol=0, atol=0, check_dtype=False, check_device=False)
        assert [value.dtype for value in state.values()] == [torch.float64, torch.float32, torch.float32]
        assert all(value.is_contiguous() for value in state.values())
        assert all(state[key].data_ptr() != saved[key].data_ptr() for key in saved)

    saved_states[1]["exp_avg"] = torch.zeros(6, 4)
    with pytest.raises(
        ValueError, match=r"parameter 1 has shape \(4, 6\), but its state 'exp_avg' has shape"
    ):
        optimizer.load_state_dict(state_dict)
