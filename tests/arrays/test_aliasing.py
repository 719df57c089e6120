"""A gradient that shares memory with a weight is read before any weight is updated."""

import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest

from talweg import ArrayOptimizer

pytestmark = pytest.mark.cpu

ALIAS_FACTORIES = {
    "same": lambda array: array,
    "view": lambda array: array[...],
    "dlpack": np.from_dlpack,
    "memoryview": lambda array: np.asarray(memoryview(array)),
    "as_strided": np.lib.stride_tricks.as_strided,
    "pointer": lambda array: np.ctypeslib.as_array(
        ctypes.cast(array.ctypes.data, ctypes.POINTER(ctypes.c_double)), array.shape
    ),
}


def assert_gradients_are_read_first(weights, aliases):
    """Use each weight's predecessor as its gradient. `aliases[i]` shares memory with `weights[i]`."""
    for index, weight in enumerate(weights):
        weight[:] = 2**index
    ArrayOptimizer(weights, "sgd", lr=0.25).step([aliases[-1], *aliases[:-1]])
    for index, weight in enumerate(weights):
        gradient = 2 ** ((index - 1) % len(weights))
        assert weight.tolist() == [2**index - 0.25 * gradient] * weight.size


@pytest.mark.parametrize("weight_count", [2, 12])
@pytest.mark.parametrize("gradient_kind", ALIAS_FACTORIES)
@pytest.mark.parametrize("weight_kind", ["same", "view", "dlpack", "pointer"])
def test_gradient_at_the_address_of_another_weight(weight_kind, gradient_kind, weight_count):
    buffers = [np.zeros(3) for _ in range(weight_count)]
    weights = list(map(ALIAS_FACTORIES[weight_kind], buffers))
    assert_gradients_are_read_first(weights, list(map(ALIAS_FACTORIES[gradient_kind], buffers)))


def test_gradient_that_overlaps_only_the_end_of_another_weight():
    buffer = np.arange(40.0)
    weights = [buffer[:20], buffer[1:2], *(np.zeros(10) for _ in range(8))]
    gradients = [np.ones(20), None, *[np.from_dlpack(buffer[19:29])[::-1]] * 8]
    ArrayOptimizer(weights, "sgd", lr=1).step(gradients)
    assert weights[-1].tolist() == list(range(-28, -18))


def open_memory_map(path):
    return np.memmap(path, float, "r+")


def open_raw_mapping(path):
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0))


def open_hard_link(path):
    link = path.with_suffix(".link")
    link.hardlink_to(path)
    return open_memory_map(link)


def open_through_dlpack(path):
    return np.from_dlpack(open_memory_map(path))


@pytest.mark.parametrize(
    ("open_weights", "open_gradients"),
    [
        (open_memory_map, open_memory_map),
        (open_memory_map, open_hard_link),
        (open_memory_map, open_raw_mapping),
        (open_raw_mapping, open_memory_map),
        (open_memory_map, open_through_dlpack),
        (open_through_dlpack, open_memory_map),
    ],
)
def test_gradient_in_a_second_mapping_of_the_weights_file(open_weights, open_gradients, tmp_path):
    path = tmp_path / "weights.bin"
    np.zeros(6).tofile(path)
    assert_gradients_are_read_first(np.split(open_weights(path), 2), np.split(open_gradients(path), 2))


@pytest.mark.parametrize("weight_count", [1, 12])
@pytest.mark.parametrize("kind", ["same", "dlpack", "memory map"])
def test_gradient_in_separate_memory_is_not_copied(kind, weight_count, tmp_path):
    def make_arrays(filename):
        shape = (weight_count, 20_000)
        if kind == "memory map":
            return list(np.memmap(tmp_path / filename, float, "w+", shape=shape))
        return list(ALIAS_FACTORIES[kind](np.zeros(shape)))

    opt = ArrayOptimizer(make_arrays("weights.bin"), "sgd")
    gradients = make_arrays("gradients.bin")
    opt.step(gradients)
    tracemalloc.start()
    try:
        opt.step(gradients)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < gradients[0].nbytes / 2
