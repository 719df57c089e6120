"""Formulas: their values, their gradients, and the errors for invalid ones."""

import math
from math import cos, e, exp, log, pi, sin, sqrt

import numpy as np
import pytest

from talweg.lab.errors import InputError
from talweg.lab.paths.autodiff import FUNCTIONS
from talweg.lab.paths.parser import MAX_DEPTH, MAX_LENGTH, parse_formula

pytestmark = pytest.mark.cpu
x, y = 0.7, 1.9


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x^2 + 10*y^2", x**2 + 10 * y**2),
        ("x**2+10y**2", x**2 + 10 * y**2),
        ("x² − 3y⁴ + x⁻¹", x**2 - 3 * y**4 + 1 / x),
        ("2ˣ + e⁻ʸ", 2**x + exp(-y)),
        ("e⁻ˣy", exp(-x) * y),
        ("x²ʸ + eˣʸ", x ** (2 * y) + exp(x * y)),
        ("2ˣ⁺¹ + eˣ ⁻ ʸ", 2 ** (x + 1) + exp(x - y)),
        ("e⁻⁽ˣ⁺ʸ⁾", exp(-x - y)),
        ("aᵇ", x**y),
        ("xⁿ", y**x),
        ("x⁰·⁵ + y²˙⁵ + x¹.⁵", x**0.5 + y**2.5 + x**1.5),
        ("x¹ᐟ² + y³/²", x**0.5 + y**1.5),
        ("x²/y² + x²·y", x**2 / y**2 + x**2 * y),
        ("e^-x² + log₂(y)", exp(-(x**2)) + math.log2(y)),
        ("x²y¹⁰", x**2 * y**10),
        ("½x² + 1½y", x**2 / 2 + 1.5 * y),
        ("1/2x^2 + y", x**2 / 2 + y),
        ("-x^2 - -y", -(x**2) + y),
        ("2^x^y", 2 ** (x**y)),
        ("x^-y", x**-y),
        ("x - y - 1 + x/y/2", x - y - 1 + x / y / 2),
        ("2xy^2", 2 * x * y**2),
        ("x(y+1)(x-1)", x * (y + 1) * (x - 1)),
        ("2×x·y÷4", x * y / 2),
        ("1e-3x + 2e^y + .5e", 1e-3 * x + 2 * e**y + 0.5 * e),
        ("sin(2πx) + cos(pi y)", sin(2 * pi * x) + cos(pi * y)),
        ("sin 2x cos y", sin(2 * x) * cos(y)),
        ("sinx + cos2y", sin(x) + cos(2 * y)),
        ("sin²x + cos^2(y) + sin(x)^2 + sin x^2", 2 * sin(x) ** 2 + cos(y) ** 2 + sin(x**2)),
        ("x ln x + Log(y) + log10(y)", x * log(x) + log(y) + math.log10(y)),
        ("√(x²+y²) + √2x", sqrt(x * x + y * y) + sqrt(2) * x),
        ("|x - y| + 2|x||y| + ||x| - 3|", y - x + 2 * x * y + 3 - x),
        ("max(x, y) - min(x, 0)", y),
        ("e^{-[x+y]}", exp(-x - y)),
        ("f(x, y) = np.exp(x) + math.pi*y", exp(x) + pi * y),
        ("z = y - x", y - x),
        ("w₁² + 3w_2", x**2 + 3 * y),
        ("x[0] - x[1]", x - y),
        ("𝑥² + 𝑦", x**2 + y),
        ("b - a", y - x),
        ("L(w, b) = w - b", x - y),
        ("lambda y, x: y - x", x - y),
        ("f(u, v) := uv^2", x * y**2),
        ("a^2 + ab + abs(b)", x**2 + x * y + y),
        (r"$\frac{1}{2}\theta_{0}^{2} + 3 \cdot \sin\left(\pi\,\theta_1\right)$", x**2 / 2 + 3 * sin(pi * y)),
        ("x.^2 + 10.*y./x", x**2 + 10 * y / x),
        ("np.square(x) + jnp.maximum(x, np.power(y, 3))", x**2 + y**3),
        ("x\u200b^2 + x\u2062y", x**2 + x * y),
    ],
)
def test_formula_has_its_mathematical_value(text, expected):
    assert parse_formula(text)([x, y]) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("name", ["x", "y", "t", "θ", "theta"])
def test_univariate_formula_is_accepted(name):
    value, gradient = parse_formula(f"3{name}^2").evaluate_with_gradient([[1.0], [2.0]])
    assert value.tolist() == [3, 12] and gradient.tolist() == [[6], [12]]


# Analytic continuations of the functions that NumPy names differently or lacks for complex numbers.
COMPLEX_FUNCTIONS = {"cbrt": lambda a: a ** (1 / 3), "ln": np.log, "abs": lambda a: a * np.sign(a.real)}
COMPLEX_FUNCTIONS |= {"min": np.minimum, "max": np.maximum}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_match_complex_step_derivatives(name):
    arity = FUNCTIONS[name].arity
    function = COMPLEX_FUNCTIONS.get(name) or getattr(np, name)

    def evaluate_reference(points):
        a, b = points.T
        return -function(*[a * b / (1 + a), b - b**2][:arity]) * a**b

    points = np.random.default_rng(0).random((20, 2))
    arguments = ",".join(["xy/(1+x)", "y-y^2"][:arity])
    value, gradient = parse_formula(f"-{name}({arguments}) x^y").evaluate_with_gradient(points)
    np.testing.assert_allclose(value, evaluate_reference(points), rtol=1e-13)
    # Im f(x + ih) / h is the derivative, without the cancellation error of a finite difference.
    expected = [evaluate_reference(points + 1e-30j * direction).imag / 1e-30 for direction in np.eye(2)]
    np.testing.assert_allclose(gradient.T, expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("text", "point", "gradient"),
    [
        ("x^3 + y^2", [-2, 0], [12, 0]),
        ("x^0 + y^1", [0, 0], [0, 1]),
        ("sqrt(x) + y", [0, 1], [math.inf, 1]),
        ("max(x, y) + 2min(y, x)", [1, 1], [1, 2]),
        ("|x| + 0^y", [0, 1], [0, 0]),
        ("cbrt(x) + y", [-1, 0], [1 / 3, 1]),
    ],
)
def test_gradients_at_singular_points(text, point, gradient):
    assert parse_formula(text).evaluate_with_gradient(point)[1].tolist() == gradient


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at the start, but found nothing"),
        ("x +", r"after 'x \+', but found nothing"),
        ("(x + y", r"expected '\)'"),
        ("x + y)", r"found '\)'"),
        ("x 2", "expected an operator"),
        ("1,5x", "found ','"),
        ("x + y = 3", "found '='"),
        ("x // 2", "found '/'"),
        ("x2 + y2", "x2 is ambiguous"),
        ("e⁻ˣ²", "x2 is ambiguous"),
        ("x² ³", "found '3'"),
        ("x²^3", "ambiguous; add parentheses"),
        ("x⁺", "expected a number"),
        ("sin⁻¹x", "positive integer power"),
        ("wᵀw", "cannot read 'ᵀ'"),
        ("sin(30º) x", "cannot read 'º'"),
        ("x₁₊₁ + x₂", "subscript '₊'"),
        ("yₓ", "subscript 'ₓ'"),
        ("2₃ x", "subscript '₃'"),
        ("sine(x)", "did you mean .sin."),
        ("sqr(x)", "did you mean 'sqrt'"),
        ("sin^-1(x)", "positive integer power"),
        (r"\frac12 x", "unknown name 'frac12'"),
        (r"\frac{x} y", "expected '{'"),
        ("log_3 x", "unknown name 'log3'"),
        ("exp2(x)", "unknown name 'exp2'"),
        (r"\sqrt[3]{x}", "unknown name 'sqrt3'"),
        (r"x\y", "expected an operator"),
        ("max(x)", "expected ','"),
        ("3 + 4", "has none"),
        ("x + y + z", "has x, y, z"),
        ("print(x)", "unknown name 'print'"),
        ("x.real", "unknown name 'real'"),
        ("x+" * MAX_LENGTH, "limit is 2000"),
        ("(" * 900 + "x" + ")" * 900, "deep"),
        ("x^" * 900 + "x", "deep"),
        ("sin " * 400 + "x", "deep"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_formula_raises(text, message):
    with pytest.raises(InputError, match=message):
        parse_formula(text)


def test_formulas_at_size_limits_are_evaluated():
    assert parse_formula("x+" * 999 + "x").evaluate_with_gradient([1.0]) == (1000, [1000])
    assert parse_formula("(" * MAX_DEPTH + "x" + ")" * MAX_DEPTH)([3.0]) == 3
    assert parse_formula("9^9^9^9 x")([1.0]) == math.inf


def test_random_text_parses_or_raises_input_error():
    rng = np.random.default_rng(0)
    parsed_count = 0
    tokens = [*"xxyy2e+-*/^()|,.²½√π= _", "sin", "max", "10", "٣", "ˣ", "⁻", "₁", "ⅷ", "½"]
    for _ in range(3000):
        try:
            formula = parse_formula("".join(rng.choice(tokens, rng.integers(1, 7))))
        except InputError:
            continue
        parsed_count += formula(np.ones((4, len(formula.variables)))).shape == (4,)
    assert parsed_count > 100
