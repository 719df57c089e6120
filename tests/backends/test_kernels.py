"""Memory accesses of compiled kernels, and their independence of thread count and CPU features."""

import platform
import sys

import pytest
import torch
from torch.nn import Parameter

from talweg import optim, rules
from tests import internals
from tests.helpers import (
    ADAM,
    OracleComparison,
    assert_bitwise_equal,
    clone_parameters,
    get_parameters,
    make_parameters,
    parametrize_classes,
    run_steps,
)
from tests.subprocesses import run_python

# Sizes on both sides of the vector widths, the quantization block size and the chunk size.
BOUNDARY_SIZES = [0, 1] + [
    boundary + offset for boundary in (16, 32, 64, internals.LLVM_CHUNK_SIZE) for offset in (-1, 0, 1)
]
GUARD_VALUE = 7

parametrize_formats = pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {}),
        (torch.float32, {"max_grad_norm": 1.0, "ema_decay": 0.9}),
        (torch.float16, {}),
        (torch.bfloat16, {"state_dtype": "8bit", "master_weights": True}),
    ],
    ids=str,
)


@parametrize_formats
def test_kernel_writes_nothing_outside_its_tensors(dtype, options, backend):
    guard_regions = []

    def copy_between_guards(tensor):
        """Return an unaligned copy of `tensor` that has a guard region on each side."""
        buffer = torch.full((69 + tensor.numel() + 71,), GUARD_VALUE, dtype=tensor.dtype)
        guard_regions.extend([buffer[:69], buffer[-71:]])
        return buffer[69:-71].view(tensor.shape).copy_(tensor)

    reference_params = make_parameters(*BOUNDARY_SIZES, dtype=dtype)
    params = [Parameter(copy_between_guards(param.detach())) for param in reference_params]
    reference = run_steps(optim.Adam(reference_params, **options, backend=backend), 1)
    optimizer = run_steps(optim.Adam(params, **options, backend=backend), 1)
    for param, reference_param in zip(params, reference_params):
        state = optimizer.state[param]
        optimizer.state[param] = {key: copy_between_guards(value) for key, value in state.items()}
        param.grad = copy_between_guards(reference_param.grad)

    reference.step()
    optimizer.step()
    assert all((region == GUARD_VALUE).all() for region in guard_regions)
    assert_bitwise_equal(params, reference_params)


def test_boundary_sizes_match_reference(backend):
    OracleComparison(ADAM, make_parameters(*BOUNDARY_SIZES), backend=backend).step_and_compare(2)


@pytest.mark.cpu
@parametrize_formats
def test_result_is_bitwise_independent_of_thread_count(dtype, options, set_thread_count):
    # A tensor of more than 64 chunks is split into larger chunks.
    initial_params = make_parameters((65 * internals.LLVM_CHUNK_SIZE + 3,), (100_001,), (5,), dtype=dtype)

    def train_with_threads(thread_count):
        set_thread_count(thread_count)
        return run_steps(optim.Adam(clone_parameters(initial_params), **options), 2)

    reference = train_with_threads(1)
    for thread_count in (2, 5):
        optimizer = train_with_threads(thread_count)
        assert_bitwise_equal(get_parameters(optimizer), get_parameters(reference))
        assert optimizer.grad_norm == reference.grad_norm


# Worker threads start on demand and then persist, so a new process shows how many a step has used.
PRINT_STARTED_THREAD_COUNTS = """
import os
import torch
from talweg import optim

torch.set_num_threads(1)
param = torch.zeros(1_000_000, requires_grad=True)
param.grad = torch.ones(1_000_000)
optimizer = optim.SGD([param])
for thread_count in (1, 3):
    torch.set_num_threads(thread_count)
    existing_threads = set(os.listdir("/proc/self/task"))
    optimizer.step()
    print(len(set(os.listdir("/proc/self/task")) - existing_threads))
"""


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc/self/task")
def test_step_uses_torch_thread_count():
    started_thread_counts = run_python("-c", PRINT_STARTED_THREAD_COUNTS).split()
    assert started_thread_counts == ["0", "2"]  # The calling thread is the remaining one.


@pytest.mark.cpu
@parametrize_formats
@pytest.mark.parametrize(
    ("cpu_name", "features"), [("x86-64", []), ("haswell", ["+avx2", "+f16c"])], ids=["baseline", "avx2"]
)
def test_kernel_for_older_x86_cpu_matches_host_bitwise(cpu_name, features, dtype, options, monkeypatch):
    if platform.machine() != "x86_64" or not set(features) <= set(internals.get_llvm_host_features()):
        pytest.skip(f"the host CPU cannot run code for {cpu_name}")
    float16_edge_cases = torch.tensor([0.0, 6e-8, -3e-5, 65504, -65504, torch.inf, torch.nan, 1e-3])
    host_params = [*make_parameters((77,), dtype=dtype), Parameter(float16_edge_cases.to(dtype))]
    older_cpu_params = clone_parameters(host_params)

    run_steps(optim.Adam(host_params, lr=1e-6, **options), 3)
    internals.set_llvm_host_cpu(monkeypatch, cpu_name, features)
    run_steps(optim.Adam(older_cpu_params, lr=1e-6, **options), 3)
    assert_bitwise_equal(older_cpu_params, host_params)


@pytest.mark.parametrize(
    ("rule_name", "weight_dtype", "state_dtype"),
    [
        *((rule_name, "float32", "float32") for rule_name in rules.RULES),
        ("adam", "bfloat16", "8bit"),
        ("adam", "float16", "bfloat16"),
    ],
)
def test_kernel_compiles_to_neon_vector_instructions(rule_name, weight_dtype, state_dtype):
    kernel = internals.build_kernel(rules.find(rule_name), weight_dtype=weight_dtype, state_dtype=state_dtype)
    assembly = internals.compile_to_assembly(kernel, "aarch64-unknown-linux-gnu")
    assert ".4s" in assembly  # An operand of four 32-bit lanes
    assert "hf2" not in assembly  # A float16 conversion by a library call, such as `__truncsfhf2`


@parametrize_classes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_compiled_step_flushes_subnormal_state_to_zero(case, dtype, backend):
    if backend == "eager":
        pytest.skip("torch's fused operations keep subnormals")
    (param,) = make_parameters((40,), dtype=dtype)
    optimizer = run_steps(case.create_optimizer([param], backend=backend), 1)
    smallest_normal = torch.finfo(dtype).tiny
    elementwise_states = [value for value in optimizer.state[param].values() if value.dim() > 0]
    for value in elementwise_states:
        value.fill_(smallest_normal / 2)
    param.grad.zero_()
    optimizer.step()
    for value in elementwise_states:
        is_subnormal = (value != 0) & (value.abs() < smallest_normal)
        assert not is_subnormal.any()


@pytest.mark.cpu
@parametrize_formats
def test_steady_state_step_allocates_no_tensor(dtype, options):
    optimizer = run_steps(optim.NAdam(make_parameters((100_000,), dtype=dtype), **options), 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert [event.name for event in profile.events()] == ["Optimizer.step#NAdam.step"]
