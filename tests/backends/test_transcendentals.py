"""The llvm backend's vectorized `exp`, `log` and `pow`, against NumPy in higher precision."""

import numpy as np
import pytest

import talweg
from talweg import ops
from tests import internals

SAMPLE_COUNT = 100_000

parametrize_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@talweg.rule
def compute_exp(x, g):
    return ops.exp(g)


@talweg.rule
def compute_log(x, g):
    return ops.log(g)


@talweg.rule
def compute_pow(x, g):
    return x**g


def apply_rule(rule, x, g):
    result = x.copy()
    talweg.ArrayOptimizer(result, rule, backend="llvm").step(g)
    return result


def make_special_values(dtype):
    limits = np.finfo(dtype)
    magnitudes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1 - limits.epsneg, 1, 1 + limits.eps]
    magnitudes += [2, 2.5, 3, 1 / limits.eps + 1, 2 / limits.eps, limits.max, np.inf, np.nan]
    return np.array([*magnitudes, *np.negative(magnitudes)], dtype)


def sample_positive_floats(generator, dtype):
    """Return floats from every binade, subnormals included, and as many that are close to 1."""
    int_dtype = f"int{np.finfo(dtype).bits}"
    bits = generator.integers(1, np.array(np.inf, dtype).view(int_dtype), SAMPLE_COUNT, int_dtype)
    return np.concatenate([bits.view(dtype), generator.uniform(0.5, 2, SAMPLE_COUNT).astype(dtype)])


def sample_logarithms(generator, dtype, count):
    """Return arguments of `exp` whose results range from underflow to overflow."""
    limits = np.finfo(dtype)
    return generator.uniform(np.log(limits.smallest_subnormal) - 2, np.log(limits.max) + 2, count)


def assert_within_ulps(actual, function, args, max_ulps):
    wide_dtype = np.float64 if actual.dtype == np.float32 else np.longdouble
    if np.finfo(wide_dtype).nmant <= np.finfo(actual.dtype).nmant:
        pytest.skip("requires a long double that is wider than float64")
    with np.errstate(all="ignore"):
        exact = function(*(arg.astype(wide_dtype) for arg in args))
        rounded = exact.astype(actual.dtype)
        is_special = ~np.isfinite(rounded) | (exact == 0)
        ulps = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(actual.dtype).max, 0)))
        errors = abs(actual - exact) / ulps
    np.testing.assert_array_equal(actual[is_special], rounded[is_special])
    has_sign = ~np.isnan(rounded)
    np.testing.assert_array_equal(np.signbit(actual[has_sign]), np.signbit(rounded[has_sign]))
    assert errors[~is_special].max() <= max_ulps


@parametrize_dtypes
def test_exp_is_within_one_ulp(dtype):
    generator = np.random.default_rng(0)
    samples = [sample_logarithms(generator, dtype, SAMPLE_COUNT), generator.normal(size=SAMPLE_COUNT)]
    x = np.concatenate([*samples, make_special_values(dtype)], dtype=dtype)
    assert_within_ulps(apply_rule(compute_exp, x, x), np.exp, [x], max_ulps=1)


@parametrize_dtypes
def test_log_is_within_one_ulp(dtype):
    x = np.concatenate([sample_positive_floats(np.random.default_rng(0), dtype), make_special_values(dtype)])
    assert_within_ulps(apply_rule(compute_log, x, x), np.log, [x], max_ulps=1)


@parametrize_dtypes
def test_pow_is_within_two_ulps_from_underflow_to_overflow(dtype):
    generator = np.random.default_rng(0)
    base = sample_positive_floats(generator, dtype)
    exponent = (sample_logarithms(generator, dtype, len(base)) / np.log(base)).astype(dtype)
    assert_within_ulps(apply_rule(compute_pow, base, exponent), np.power, [base, exponent], max_ulps=2)


@parametrize_dtypes
def test_pow_of_special_and_negative_values_matches_numpy(dtype):
    base, exponent = (grid.flatten() for grid in np.meshgrid(*[make_special_values(dtype)] * 2))
    assert_within_ulps(apply_rule(compute_pow, base, exponent), np.power, [base, exponent], max_ulps=2)


@pytest.mark.parametrize("rule", [compute_exp, compute_log, compute_pow], ids=["exp", "log", "pow"])
def test_kernel_calls_no_library_function(rule):
    assembly = internals.compile_to_assembly(internals.build_kernel(rule), "aarch64-unknown-linux-gnu")
    assert ".4s" in assembly  # An operand of four 32-bit lanes
    assert not any(name in assembly for name in ("expf", "logf", "powf"))
