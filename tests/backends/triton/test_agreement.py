"""The Triton and eager backends must give bitwise the same results as the LLVM backend."""

import pytest
import torch
from torch.nn import Parameter

from talweg import optim
from tests import internals
from tests.helpers import (
    assert_bitwise_equal,
    get_parameters,
    parametrize_classes,
    run_steps,
    save_and_load,
)
from tests.oracles import CASES

pytest.importorskip("triton")

FULL_AND_PARTIAL_TILES = (2048 + 65,)
SHAPES = [FULL_AND_PARTIAL_TILES, (0,), (), (2, 64), (7, 9), (192,)]

BFLOAT16_STATE = (torch.float32, {"state_dtype": torch.bfloat16, "ema_decay": 0.9, "max_grad_norm": 1.0})
MASTER_WEIGHTS = (torch.bfloat16, {"state_dtype": "8bit", "master_weights": True})
FORMATS = [
    BFLOAT16_STATE,
    (torch.float32, {"state_dtype": "8bit"}),
    (torch.bfloat16, {}),
    MASTER_WEIGHTS,
    (torch.float16, {"skip_nonfinite": True}),
]


def make_cpu_parameters(shapes, dtype):
    return [Parameter(torch.randn(shape, device="cpu").to(dtype)) for shape in shapes]


def copy_parameters_to(params, device):
    return [Parameter(param.detach().to(device, copy=True)) for param in params]


def copy_to_test_device(params):
    """Copy `params` to the device that pytest's `--device` option selects."""
    return copy_parameters_to(params, torch.get_default_device())


def get_sgd_options(format_options, backend):
    """The eager backend's fused operations round as separate ones do only if factors are powers of two."""
    if backend != "eager":
        return {"lr": 0.01, "momentum": 0.9} | format_options
    ema_options = {"ema_decay": 0.5} if "ema_decay" in format_options else {}
    return {"lr": 2**-7, "momentum": 0.5} | format_options | ema_options


def get_snapshot(optimizer):
    """Return one dict per parameter, with its value under "weight" and its state, all on the CPU."""
    snapshot = []
    for param in get_parameters(optimizer):
        tensors = {"weight": param, **optimizer.state[param]}
        snapshot.append({key: tensor.detach().cpu() for key, tensor in tensors.items()})
    return snapshot


@parametrize_classes
def test_each_class_matches_llvm_bitwise(case):
    cpu_params = make_cpu_parameters([FULL_AND_PARTIAL_TILES], torch.float32)
    device_params = copy_to_test_device(cpu_params)
    (expected,) = get_snapshot(run_steps(case.create_optimizer(cpu_params, backend="llvm"), 3))
    (actual,) = get_snapshot(run_steps(case.create_optimizer(device_params, backend="triton"), 3))
    if case.name == "NAdam":  # `mu_product` is a float64 from `pow`, whose last bit depends on the library.
        torch.testing.assert_close(actual.pop("mu_product"), expected.pop("mu_product"), rtol=1e-14, atol=0)
    assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
@pytest.mark.parametrize("device_backend", ["triton", "eager"])
def test_each_storage_format_matches_llvm_bitwise(dtype, options, device_backend):
    options = get_sgd_options(options, device_backend)

    # SGD needs no square root, which torch does not always round correctly on the CPU.
    def train_with(backend, params):
        return run_steps(optim.SGD(params, **options, backend=backend), 2)

    cpu_params = make_cpu_parameters(SHAPES, dtype)
    device_params = copy_to_test_device(cpu_params)
    expected = get_snapshot(train_with("llvm", cpu_params))
    assert_bitwise_equal(get_snapshot(train_with(device_backend, device_params)), expected)


@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_special_values_match_llvm_bitwise(state_dtype):
    special_values = torch.tensor(
        [0.0, -0.0, 1e-45, -3e-39, 2e-38, 1e-20, 1.0, -3e38, torch.inf, -torch.inf, torch.nan], device="cpu"
    )
    weights, gradients = torch.cartesian_prod(special_values, special_values).T

    def compute_result_bits(backend, device):
        param = Parameter(weights.contiguous().to(device))
        param.grad = gradients.contiguous().to(device)
        optimizer = optim.Adam([param], amsgrad=True, maximize=True, state_dtype=state_dtype, backend=backend)
        optimizer.step()
        optimizer.step()
        # NaN payloads may differ. Comparing integers distinguishes 0.0 from -0.0.
        result = param.detach().cpu().nan_to_num(nan=7.0, posinf=torch.inf, neginf=-torch.inf)
        return result.view(torch.int32)

    expected = compute_result_bits("llvm", "cpu")
    assert_bitwise_equal(compute_result_bits("triton", torch.get_default_device()), expected)


@pytest.mark.parametrize(("dtype", "options"), [BFLOAT16_STATE, MASTER_WEIGHTS], ids=str)
def test_checkpoint_round_trip_through_device_matches_cpu_run(dtype, options):
    def resume_on(source_optimizer, device, backend):
        params = copy_parameters_to(get_parameters(source_optimizer), device)
        resumed_optimizer = optim.Adam(params, **options, backend=backend)
        resumed_optimizer.load_state_dict(save_and_load(source_optimizer.state_dict()))
        return resumed_optimizer

    cpu_optimizer = run_steps(optim.Adam(make_cpu_parameters([(130,), (3, 5)], dtype), **options), 1)
    device_optimizer = resume_on(cpu_optimizer, torch.get_default_device(), "triton")
    run_steps(device_optimizer, 1, seed=1)
    assert device_optimizer.plan().backends == {"triton"}
    round_trip_optimizer = resume_on(device_optimizer, "cpu", "llvm")
    run_steps(round_trip_optimizer, 1, seed=2)

    run_steps(cpu_optimizer, 1, seed=1)
    run_steps(cpu_optimizer, 1, seed=2)
    assert_bitwise_equal(get_snapshot(round_trip_optimizer), get_snapshot(cpu_optimizer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES[::3], ids=str)
def test_eager_concatenation_does_not_change_results(case, dtype, monkeypatch):
    """Covers several groups, a transposed tensor, unequal step counts, and batches that reach the limit."""
    initial_params = make_cpu_parameters(SHAPES * 3, dtype)

    def train_with_limit(element_count):
        internals.set_eager_chunk_size(monkeypatch, element_count)
        params = copy_to_test_device(initial_params)
        params[4].data = params[4].data.T
        param_groups = [{"params": params[:12]}, {"params": params[12:], "lr": 0.01}]
        optimizer = run_steps(case.create_optimizer(param_groups, ema_decay=0.5, backend="eager"), 1)
        for param in params[3::4]:
            param.grad = None
        optimizer.step()
        return get_snapshot(run_steps(optimizer, 1))

    assert_bitwise_equal(train_with_limit(300), train_with_limit(0))


@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {}), *FORMATS], ids=str)
def test_eager_slices_match_llvm_bitwise(dtype, options, monkeypatch):
    internals.set_eager_chunk_size(monkeypatch, 500)
    options = get_sgd_options(options, "eager")

    def train_with(backend, params):
        return run_steps(optim.SGD(params, **options, backend=backend), 2)

    cpu_params = make_cpu_parameters([FULL_AND_PARTIAL_TILES, (3, 333), (7,), (9,)], dtype)
    device_params = copy_to_test_device(cpu_params)
    expected = get_snapshot(train_with("llvm", cpu_params))
    assert_bitwise_equal(get_snapshot(train_with("eager", device_params)), expected)


def test_eager_backend_applies_both_updates_where_views_overlap():
    matrix = torch.zeros(6, 6)
    views = [Parameter(matrix[:, 0]), Parameter(matrix[5, ::2])]  # Both contain matrix[5, 0].
    for view in views:
        view.grad = torch.ones_like(view)
    optim.SGD(views, lr=1.0, backend="eager").step()
    assert matrix[5].tolist() == [-2, 0, -1, 0, -1, 0]
