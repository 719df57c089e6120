"""The PTX that the Triton backend generates. Triton ships its own assembler, so no GPU is required."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.backends.triton import compile_ptx
from tests.subprocesses import run_python

pytest.importorskip("triton")

parametrize_architectures = pytest.mark.parametrize("architecture", compile_ptx.ARCHITECTURES)


@pytest.fixture(scope="module")
def ptx_statistics(tmp_path_factory):
    """Map an architecture and a kernel name to the result of `collect_ptx_statistics`."""
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}

    def compile_in_subprocess(architecture):
        return json.loads(run_python("-m", compile_ptx.__name__, str(architecture), **environment))

    with ThreadPoolExecutor() as executor:
        results = executor.map(compile_in_subprocess, compile_ptx.ARCHITECTURES)
        return dict(zip(compile_ptx.ARCHITECTURES, results))


def count_instructions(statistics, opcode_pattern):
    opcode_counts = statistics["opcode_counts"]
    return sum(count for opcode, count in opcode_counts.items() if re.fullmatch(opcode_pattern, opcode))


@parametrize_architectures
@pytest.mark.parametrize("kernel_name", compile_ptx.KERNELS)
def test_aligned_tile_uses_16_byte_loads_and_stores(kernel_name, architecture, ptx_statistics):
    statistics = ptx_statistics[architecture][kernel_name]
    assert statistics["architecture"] == architecture
    for operation, tile_bytes in statistics["tile_bytes"].items():
        # Vector accesses must cover exactly one tile. Any others would be on the unaligned path, and fault.
        vector_count = count_instructions(statistics, rf"{operation}\.global\.(v4\.b32|v2\.b64)")
        assert 16 * statistics["thread_count"] * vector_count == tile_bytes
        assert count_instructions(statistics, rf"{operation}\.global\.(v2\.b32|v\d\.b(8|16))") == 0
    assert count_instructions(statistics, r"(ld|st)\.local.*") == 0


# The custom rule calls libdevice's `exp`, `log` and `pow`, which contain approximate instructions.
@parametrize_architectures
@pytest.mark.parametrize("kernel_name", [name for name in compile_ptx.KERNELS if name != "custom"])
def test_floating_point_instructions_are_correctly_rounded(kernel_name, architecture, ptx_statistics):
    statistics = ptx_statistics[architecture][kernel_name]
    assert count_instructions(statistics, r"(add|sub|mul)\.rn\.f\d+") > 0
    assert count_instructions(statistics, r"(fma|mad)\..*f\d+") == 0
    # The assembler may fuse a multiplication and an addition that have no rounding modifier.
    assert count_instructions(statistics, r"(add|sub|mul)\.f\d+") == 0
    assert count_instructions(statistics, r".*\.(ftz|approx|full)\..*") == 0


@parametrize_architectures
def test_kernels_with_row_and_column_sums_compile_without_spills_or_atomics(architecture, ptx_statistics):
    assert len(ptx_statistics[architecture]["staged"]) > 2
    for statistics in ptx_statistics[architecture]["staged"]:
        assert count_instructions(statistics, r"(ld|st)\.local.*|(atom|red)\..*") == 0
