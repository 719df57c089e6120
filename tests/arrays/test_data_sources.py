"""The batches that minimize passes to fun."""

import itertools
import threading
from dataclasses import dataclass

import numpy as np
import pytest

from talweg import minimize, schedules
from tests.arrays.reference import (
    compute_least_squares,
    make_regression_data,
)

pytestmark = pytest.mark.cpu


def record_batches(row_count, **options):
    batches = []

    def fun(x, indices, doubled_indices):
        assert list(doubled_indices) == [2 * index for index in indices]
        batches.append(indices.tolist())
        return 0.0, 0.0

    result = minimize(fun, 0, "sgd", data=(np.arange(row_count), range(0, 2 * row_count, 2)), **options)
    return batches[: result.nit]


@pytest.mark.parametrize(
    ("batch_size", "expected_sizes"), [(None, [10]), (99, [10]), (1, [1] * 10), (4, [4, 4, 2])]
)
def test_each_epoch_uses_each_row_once(batch_size, expected_sizes):
    batches = record_batches(10, batch_size=batch_size, max_epochs=2)
    assert list(map(len, batches)) == expected_sizes * 2
    first = list(itertools.chain(*batches[: len(expected_sizes)]))
    second = list(itertools.chain(*batches[len(expected_sizes) :]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert (first == second) == (expected_sizes == [10])


def test_seed_determines_row_order():
    first, repeated, other = (record_batches(30, batch_size=4, max_steps=9, seed=seed) for seed in (1, 1, 2))
    assert first == repeated != other


def convert_to_memory_map(X, y, directory):
    np.save(directory / "X.npy", X)
    return np.load(directory / "X.npy", mmap_mode="r"), y


def convert_to_pandas(X, y, directory):
    pandas = pytest.importorskip("pandas")
    labels = np.arange(len(y))[::-1]
    return pandas.DataFrame(X, index=labels), pandas.Series(y, index=labels)


@pytest.mark.parametrize(
    "convert",
    [
        convert_to_memory_map,
        convert_to_pandas,
        lambda X, y, _: (np.asfortranarray(X), y.tolist()),
        lambda X, y, _: (pytest.importorskip("scipy.sparse").coo_matrix(X), y),
        lambda X, y, _: (pytest.importorskip("scipy.sparse").csr_array(X), y),
    ],
)
def test_all_data_types_give_the_same_result(convert, tmp_path):
    X, y = make_regression_data()
    expected, actual = (
        minimize(compute_least_squares, [0, 0, 0], "sgd", lr=0.1, data=data, batch_size=20, max_epochs=3)
        for data in ((X, y), convert(X, y, tmp_path))
    )
    np.testing.assert_allclose(actual.x, expected.x)
    assert actual.fun == pytest.approx(compute_least_squares(actual.x, X, y)[0])
    np.testing.assert_allclose(actual.jac, compute_least_squares(actual.x, X, y)[1])


def test_stream_is_consumed_only_up_to_max_steps():
    stream = ((np.array([[1.0]]), [value]) for value in itertools.count(1))
    result = minimize(
        compute_least_squares, [0], "sgd", lr=schedules.inverse_time(1), data=stream, max_steps=99
    )
    assert result.x == pytest.approx([50])  # with lr = 1/t, x is the running mean
    assert result.fun == pytest.approx(np.mean((np.arange(80, 100) - 50) ** 2 / 2))
    assert next(stream)[1] == [100]


def test_exhausted_stream_ends_the_run():
    result = minimize(lambda x, g: (x, g), 0, "sgd", lr=1, data=iter([1, 2, 3]))
    assert (result.x, result.nit, result.success, result.reason) == (-6, 3, True, "end_of_data")


@dataclass
class Sample:
    values: np.ndarray


def wrap_in_series(buffer):
    return pytest.importorskip("pandas").Series(buffer, copy=False)


def wrap_in_tensor(buffer):
    return pytest.importorskip("torch").from_numpy(buffer)


BATCH_WRAPPERS = {  # a function that wraps a buffer without copying it, and one that reads the value
    "array": (lambda buffer: buffer, lambda batch: batch[0]),
    "view": (lambda buffer: buffer[:], lambda batch: batch[0]),
    "list": (lambda buffer: [buffer], lambda batch: batch[0][0]),
    "dict": (lambda buffer: {"values": buffer}, lambda batch: batch["values"][0]),
    "object": (Sample, lambda batch: batch.values[0]),
    "series": (wrap_in_series, lambda batch: batch.iloc[0]),
    "tensor": (wrap_in_tensor, lambda batch: batch.item()),
}


@pytest.mark.parametrize("wrapper", BATCH_WRAPPERS)
def test_stream_may_reuse_its_buffer(wrapper):
    wrap_buffer, read_value = BATCH_WRAPPERS[wrapper]

    def generate_batches():
        buffer = np.zeros(1)
        for value in itertools.cycle([0.0, 1.0]):
            buffer[0] = value
            yield (wrap_buffer(buffer),)

    def fun(x, batch):
        return read_value(batch), read_value(batch)

    # Each convergence check follows a batch of 0, while the mean of the latest batches is 0.5.
    result = minimize(fun, 0, "sgd", data=generate_batches(), gtol=0.1, max_steps=61)
    assert (result.reason, result.nit) == ("max_steps", 61)
    assert (result.fun, result.jac) == pytest.approx((0.5, 0.5))


def test_stream_may_reuse_its_argument_list():
    def generate_batches():
        arguments = [None]
        for value in (1.0, 2.0, 6.0):
            arguments[0] = value
            yield arguments

    result = minimize(lambda x, value: (value, 0), 0, "sgd", data=generate_batches())
    assert result.fun == pytest.approx(3)


def test_stream_may_yield_objects_that_cannot_be_copied():
    lock = threading.Lock()

    def fun(x, value, argument):
        assert argument is lock
        return value, 0

    assert minimize(fun, 0, "sgd", data=iter([(1, lock), (3, lock)])).fun == 2
