"""For every memory layout, a step matches the reference and writes only to the weights."""

import pickle

import numpy as np
import pytest

from talweg import ArrayOptimizer
from talweg.arrays.adapter import NumpyAdapter
from tests.arrays import parametrize_backends, reference

pytestmark = pytest.mark.cpu


def fill_array(target, values):
    target[...] = values
    return target


def copy_unaligned(a):
    return fill_array(np.zeros(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape), a)


LAYOUTS = {
    "c": np.copy,
    "fortran": np.asfortranarray,
    "permuted": lambda a: a.transpose(1, 2, 0).copy().transpose(2, 0, 1),
    "strided": lambda a: a.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": copy_unaligned,
    "field": lambda a: fill_array(np.zeros(a.shape, [("flag", "u1"), ("value", a.dtype)])["value"], a),
}


def make_random_arrays(shape, dtype=float, count=4):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(count, *shape)) + 1j * rng.normal(size=(count, *shape))
    if np.dtype(dtype).kind != "c":
        values = values.real
    return [np.array(value, dtype) for value in values]


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_weight_layout_accepts_every_gradient_layout(layout, dtype):
    initial, *gradients = make_random_arrays((3, 4, 5), dtype, 1 + len(LAYOUTS))
    weight = LAYOUTS[layout](initial)
    opt = ArrayOptimizer(weight, "adam", lr=0.1)
    for gradient, apply_layout in zip(gradients, LAYOUTS.values()):
        opt.step(apply_layout(gradient))
    np.testing.assert_allclose(weight, reference.run_adam(initial, gradients), atol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0), (1, 5, 1), (17,)], ids=str)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@parametrize_backends
def test_scalar_empty_and_small_shapes_match_reference(shape, dtype, backend):
    initial, *gradients = make_random_arrays(shape, dtype)
    weights = [initial.copy(), initial.copy()]
    opt = ArrayOptimizer(weights, "adam", lr=0.1, backend=backend)
    for gradient in gradients:
        opt.step([gradient, gradient[()]])
    np.testing.assert_allclose(weights, [reference.run_adam(initial, gradients)] * 2, atol=1e-14)


def test_multithreaded_step_matches_reference():
    initial, *gradients = make_random_arrays((400_003,), count=3)
    weight = initial.copy()
    opt = ArrayOptimizer(weight, "adam", lr=0.1)
    for gradient in gradients:
        opt.step(gradient)
    np.testing.assert_allclose(weight, reference.run_adam(initial, gradients), atol=1e-14)


def test_omp_num_threads_limits_thread_count(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cpu_count = NumpyAdapter().get_thread_count()
    for setting, expected in {"1": 1, "1,4": 1, "9999": cpu_count, "": cpu_count, "0": cpu_count}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
        assert NumpyAdapter().get_thread_count() == expected


def test_guard_returns_data_addresses():
    arrays = [apply_layout(np.ones((2, 3, 4))) for apply_layout in LAYOUTS.values()]
    assert NumpyAdapter().create_guard(arrays)(arrays) == [array.ctypes.data for array in arrays]


def test_guard_rejects_different_layouts():
    template = np.ones((3, 3))
    guard = NumpyAdapter().create_guard([template, template])
    duplicate = pickle.loads(pickle.dumps(template))  # its dtype is equal, but is another object
    assert guard([template, duplicate]) == [template.ctypes.data, duplicate.ctypes.data]
    read_only = np.frombuffer(template.tobytes()).reshape(3, 3)
    others = [
        template.T,
        template[:2],
        template[None],
        template.view(">f8"),
        template.view(np.int64),
        read_only,
        None,
        1.0,
    ]
    for other in [*others, np.ma.array(template)]:
        assert guard([template, other]) is None
    assert guard([template]) is None


def test_step_on_views_leaves_other_elements_unchanged():
    buffer = np.ones((4, 6))
    ArrayOptimizer([buffer[0, 1:4], buffer[1:, ::3]], "sgd", lr=1).step([np.ones(3), np.ones((3, 2))])
    assert buffer.tolist() == [[1, 0, 0, 0, 1, 1], *[[0, 1, 1, 0, 1, 1]] * 3]


@parametrize_backends
def test_float16_accumulates_updates_below_its_resolution(backend):
    weight = np.ones(2000, np.float16)
    opt = ArrayOptimizer(weight, "sgd", lr=1e-4, backend=backend)
    for _ in range(100):
        opt.step(np.ones_like(weight))
    assert weight.mean(dtype=float) == pytest.approx(0.99, abs=3e-4)


def test_memory_map_is_updated_on_disk(tmp_path):
    path = tmp_path / "weights.npy"
    np.save(path, np.ones((3, 4)))
    weight = np.load(path, mmap_mode="r+")
    opt = ArrayOptimizer(weight, "sgd", lr=0.25)
    opt.step(weight)
    weight.flush()
    assert (np.load(path) == 0.75).all()
    assert opt.plan().backends == {"llvm"}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@parametrize_backends
def test_matrix_subclass_is_updated_elementwise(backend):
    initial, *gradients = make_random_arrays((3, 3))
    weight = np.matrix(initial)
    opt = ArrayOptimizer(weight, "adam", lr=0.1, backend=backend)
    for gradient in gradients:
        opt.step(np.matrix(gradient))
    np.testing.assert_allclose(weight, reference.run_adam(initial, gradients))


@pytest.mark.parametrize(
    "gradient",
    [
        [1, 1, 1],
        (1.0, 1.0, 1.0),
        np.ones(3, int),
        np.ones(3, bool),
        np.ones(3, np.float16),
        np.ones(3, np.longdouble),
        np.broadcast_to(1.0, 3),
        np.frombuffer(np.ones(3).tobytes()),
        np.frombuffer(np.ones(3, ">f8").tobytes(), ">f8"),
        np.ma.array([1.0, 1.0, 1.0]),
    ],
    ids=lambda g: f"{type(g).__name__}-{getattr(g, 'dtype', '')}",
)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_any_numeric_gradient_is_accepted(gradient, dtype):
    weight = np.zeros(3, dtype)
    opt = ArrayOptimizer(weight, "sgd", lr=0.5)
    opt.step(np.ones(3, dtype))
    opt.step(gradient)
    assert weight.tolist() == [-1, -1, -1]


@parametrize_backends
def test_overlapping_weights_receive_both_updates(backend):
    buffer = np.zeros(6)
    opt = ArrayOptimizer([buffer[:4], buffer[2:], buffer], "sgd", lr=1, backend=backend)
    opt.step([np.full(4, 1.0), np.full(4, 2.0), np.full(6, 10.0)])
    assert buffer.tolist() == [-11, -11, -13, -13, -12, -12]


def test_gradient_that_is_a_weight_is_read_before_the_update():
    a, b = np.full(3, 2.0), np.full(3, 4.0)
    ArrayOptimizer([a, b], "sgd", lr=0.5).step([b, a])
    assert (a[0], b[0]) == (0, 3)
    buffer = np.arange(100.0)
    ArrayOptimizer(buffer[1:], "sgd", lr=1).step(buffer[:-1])
    assert (buffer[1:] == 1).all()


def test_reallocated_weight_is_updated():
    weight = np.ones(4)
    opt = ArrayOptimizer(weight, "sgd", lr=1)
    opt.step(np.ones(4))
    weight.resize(10**6, refcheck=False)
    weight.resize(4, refcheck=False)
    opt.step(np.ones(4))
    assert weight.tolist() == [-1] * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda w: setattr(w, "shape", (2, 2)), r"shape \(2, 2\)"),
        (lambda w: setattr(w, "dtype", np.int64), "dtype int64"),
        (lambda w: setattr(w, "dtype", np.float32), r"shape \(8,\)"),
        (lambda w: w.setflags(write=False), "read-only"),
    ],
)
def test_weight_metadata_change_raises(mutate, message):
    weight = np.ones(4)
    opt = ArrayOptimizer(weight, "adam")
    opt.step(np.ones(4))
    before = weight.tobytes()
    mutate(weight)
    with pytest.raises(ValueError, match=message):
        opt.step(np.ones(4))
    assert weight.tobytes() == before
