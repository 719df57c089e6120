"""A GPU step only enqueues work: few launches, no synchronization, any stream or device, CUDA graphs."""

import gc
import math

import pytest
import torch
from torch.nn import Parameter

from talweg import optim
from tests import internals
from tests.backends.triton.fake_cuda import FakeCuda, OperationRecorder, RealCuda
from tests.helpers import (
    ADAM,
    OracleComparison,
    assert_bitwise_equal,
    clone_parameters,
    get_parameters,
    make_parameters,
    run_steps,
)
from tests.oracles import TORCH_CLASSES

pytest.importorskip("triton")

ALL_OPTIONS = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9, "backend": "triton"}


@pytest.fixture
def gpu(monkeypatch):
    if torch.get_default_device().type == "cuda":
        yield RealCuda()
    else:
        with FakeCuda(monkeypatch) as fake_cuda:
            yield fake_cuda


@pytest.mark.parametrize("tensor_count", [1, 300])
def test_triton_launch_count_is_independent_of_tensor_count(tensor_count, monkeypatch):
    launched_functions = []
    internals.intercept_triton_launches(monkeypatch, lambda name, launch: launched_functions.append(name))
    with OperationRecorder() as recorder:
        params = make_parameters(*[(5,)] * tensor_count)
        optimizer = run_steps(optim.AdamW(params, **ALL_OPTIONS), 1)
        launched_functions.clear()
        recorder.names.clear()
        optimizer.step()
    assert launched_functions == ["elements", "scalars", "elements"]
    assert len(recorder.names) <= 10


@pytest.mark.parametrize("class_name", ["Adafactor", "LAMB", "StableAdamW", "Prodigy", "Muon", "NorMuon"])
def test_staged_rule_has_a_fixed_launch_count_and_does_not_synchronize(class_name, gpu, monkeypatch):
    def count_launches(tensor_count):
        launches = []
        with monkeypatch.context() as patch, OperationRecorder() as recorder:
            internals.intercept_triton_launches(patch, lambda name, launch: launches.append(name))
            params = make_parameters(*[(3, 5)] * tensor_count)
            optimizer = run_steps(getattr(optim, class_name)(params, backend="triton", track_norms=True), 1)
            launches.clear()
            recorder.names.clear()
            with gpu.forbid_synchronization():
                optimizer.step()
        return len(launches), len(recorder.names)

    assert count_launches(2) == count_launches(50)


@pytest.mark.parametrize("class_name", TORCH_CLASSES)
def test_eager_operation_count_is_independent_of_tensor_count(class_name):
    def count_operations(tensor_count):
        with OperationRecorder() as recorder:
            params = make_parameters(*[(3, 5)] * tensor_count)
            optimizer = run_steps(getattr(optim, class_name)(params, backend="eager"), 2)
            recorder.names.clear()
            optimizer.step()
        # Each step count is read with `item()`. It is stored on the host, so that launches no kernel.
        return sum("_local_scalar_dense" not in name for name in recorder.names)

    assert count_operations(2) == count_operations(200)


def test_new_gradient_addresses_cause_no_replanning_with_more_tensors_than_warp_lanes():
    comparison = OracleComparison(ADAM, make_parameters(*range(1, 35)), backend="triton")
    retained_gradients = []  # Prevents the allocator from reusing their addresses.
    for _ in range(2):
        retained_gradients.extend(param.grad for param in comparison.params)
        comparison.step_and_compare()
    assert comparison.optimizer.plan().builds == 1


@pytest.mark.parametrize("lr_dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_tensor_lr_is_read_without_synchronization(lr_dtype, gpu):
    params = make_parameters((40,), (3,))
    reference_params = clone_parameters(params)
    tensor_lr = torch.tensor(0.5, dtype=lr_dtype)
    optimizer = run_steps(optim.AdamW(params, tensor_lr, **ALL_OPTIONS), 1)
    reference = run_steps(optim.AdamW(reference_params, 0.5, **ALL_OPTIONS), 1)

    tensor_lr.fill_(0.125)
    reference.param_groups[0]["lr"] = 0.125
    with gpu.forbid_synchronization():
        optimizer.step()
        reference.step()
    assert_bitwise_equal(params, reference_params)


@pytest.mark.parametrize(
    ("class_name", "options"), [("NAdam", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_cuda_graph_replay_matches_step(class_name, options, gpu):
    """Replays stay valid between ordinary steps that use other gradient tensors or rebuild the plan."""
    optimizer_class = getattr(optim, class_name)
    params = make_parameters((70,), (3,))
    reference_params = clone_parameters(params)
    tensor_lr = torch.tensor(0.5)
    optimizer = run_steps(optimizer_class(params, tensor_lr, **options, **ALL_OPTIONS), 1)
    reference = run_steps(optimizer_class(reference_params, tensor_lr, **options, **ALL_OPTIONS), 1)

    captured_gradients = [torch.zeros_like(param) for param in params]
    for param, captured_gradient in zip(params, captured_gradients):
        param.grad = captured_gradient
    replay = gpu.capture(optimizer.step)
    assert_bitwise_equal(params, reference_params)  # A capture runs nothing.

    for step, scale in enumerate([1.0, math.inf, 2.0, math.nan, 3.0, 4.0]):
        tensor_lr.fill_(0.1 / (step + 1))
        for param, reference_param, captured_gradient in zip(params, reference_params, captured_gradients):
            gradient = scale * torch.randn_like(param)
            reference_param.grad = gradient
            captured_gradient.copy_(gradient)
            # From step 4 the gradient is a non-dense view, which must be copied.
            param.grad = gradient if step < 4 else torch.stack([gradient, gradient], dim=1)[:, 0]
        reference.step()
        if step == 4:  # Switching an option on and off forces a new plan.
            for maximize in (True, False):
                optimizer.param_groups[0]["maximize"] = maximize
                optimizer.plan()
        if step in (2, 4):
            optimizer.step()
            gc.collect()  # Must not free the buffers that the graph reads.
        else:
            replay()
        assert_bitwise_equal(params, reference_params)
        assert optimizer.grad_norm == pytest.approx(reference.grad_norm, nan_ok=True)
    assert optimizer.skipped_steps == 2
    assert optimizer.plan().builds == 2


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("backend", "warmup_step_count", "message"),
    [("triton", 0, "outside the capture"), ("eager", 1, "eager backend")],
)
def test_capture_of_first_step_or_eager_step_raises(backend, warmup_step_count, message, gpu):
    (param,) = make_parameters((3,))
    optimizer = run_steps(optim.Adam([param], backend=backend), warmup_step_count)
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match=message):
        gpu.capture(optimizer.step)


@pytest.mark.usefixtures("gpu")
def test_plan_built_in_inference_mode_runs_outside_it():
    optimizer = optim.Adam(make_parameters((3,)), **ALL_OPTIONS)
    with torch.inference_mode():
        run_steps(optimizer, 1)
    run_steps(optimizer, 2, seed=1)
    assert optimizer.skipped_steps == 0


@pytest.mark.cuda
def test_steps_queued_on_busy_side_stream_match_synchronous_steps():
    params = make_parameters((5000,), (3,))
    reference_params = clone_parameters(params)
    side_stream = torch.cuda.Stream()
    optimizer = run_steps(optim.Adam(params), 1)
    reference = run_steps(optim.Adam(reference_params), 1)
    gradients_per_step = [[torch.randn_like(param) for param in params] for _ in range(50)]

    def run_scheduled_steps(optimizer, synchronize):
        for step, gradients in enumerate(gradients_per_step):
            optimizer.param_groups[0]["lr"] = 1 / (step + 1)
            for param, gradient in zip(get_parameters(optimizer), gradients):
                param.grad = gradient
            optimizer.step()
            if synchronize:
                torch.cuda.synchronize()

    run_scheduled_steps(reference, synchronize=True)
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(
            10**9
        )  # Blocks the stream, so that the host queues steps before the first one runs.
        run_scheduled_steps(optimizer, synchronize=False)
    side_stream.synchronize()
    assert_bitwise_equal(params, reference_params)


@pytest.mark.cuda
@pytest.mark.parametrize("second_device", ["cpu", "cuda:1"])
@pytest.mark.parametrize("requested_backend", ["auto", "eager"])
def test_clipping_across_devices_matches_single_device(second_device, requested_backend):
    if second_device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("requires two GPUs")
    single_device_params = make_parameters((3000,), (70,))
    multi_device_params = [
        Parameter(param.detach().to(device, copy=True))
        for param, device in zip(single_device_params, ("cuda:0", second_device))
    ]
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "backend": requested_backend}
    for params in (single_device_params, multi_device_params):
        run_steps(optim.Adam(params, lr=torch.tensor(0.1), **options), 3)
    torch.testing.assert_close(multi_device_params, single_device_params, check_device=False)


@pytest.mark.cuda
def test_tensor_with_more_than_2_to_the_32_elements_is_fully_updated():
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < 20e9:
        pytest.skip("requires 20 GB of free GPU memory")
    param = torch.zeros(2**32 + 2100, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    optim.SGD([param], lr=1.0).step()
    minimum, maximum = torch.aminmax(param.detach())
    assert minimum.item() == maximum.item() == -1
