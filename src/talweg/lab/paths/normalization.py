"""Rewrite the Unicode, LaTeX, NumPy and MATLAB notations of a formula in the parser's plain notation."""

import re
import unicodedata

from talweg.lab.errors import InputError

LETTER_PATTERN = r"[^\W\d_]"

_OPERATOR_TRANSLATION = str.maketrans(
    dict.fromkeys("−–—‐", "-") | dict.fromkeys("×·⋅∗", "*") | dict.fromkeys("÷⁄∕", "/") | {"√": " sqrt "}
)
# Unicode has no superscript decimal point or slash, so an exponent is typed with these lookalikes.
_EXPONENT_PUNCTUATION = dict.fromkeys(".·˙ᐧ⋅", ".") | dict.fromkeys("/⁄∕ᐟ", "/")
# Superscripts that are not exponents: the transpose sign, ordinal (often degree) signs and trademarks.
_NON_EXPONENTS = "ᵀªº™℠"
_FRACTION_PATTERN = "[¼-¾⅐-⅞]"


def normalize_formula(text: str) -> str:
    """Return `text` in plain notation: `½x² − np.sin(x)` becomes `(1/2)x^2 - sin(x)`.

    Raises:
        InputError: If a superscript or subscript has no unambiguous meaning.
    """
    # Text copied from web pages can contain invisible format characters.
    text = "".join(character for character in text if unicodedata.category(character) != "Cf")

    # LaTeX
    text = re.sub(r"\\(?:cdot|times)", "*", text)
    text = re.sub(r"\\(?:left|right|[,;! ]|(?=[a-z]{2}))", " ", text.strip().strip("$"))
    text = text.replace("theta", "θ")

    # Unicode. NFKC moves superscripts, subscripts and fractions to the baseline, so it runs last.
    _check_subscripts(text)
    text = _replace_superscripts(text)
    text = re.sub(f"(?<![0-9]){_FRACTION_PATTERN}", r"(\g<0>)", text)
    text = re.sub(f"([0-9]+)({_FRACTION_PATTERN})", r"(\1+\2)", text)
    text = unicodedata.normalize("NFKC", text).translate(_OPERATOR_TRANSLATION)

    # Programming languages: `**`, MATLAB's `.*`, module prefixes, and the indices `x_1`, `x_{1}`, `x[1]`.
    text = text.replace("**", "^")
    text = re.sub(r"\.(?=[*/^])", "", text)
    text = re.sub(r"\b(?:np|jnp|numpy|math|torch)\.", "", text)
    return re.sub(rf"(?<={LETTER_PATTERN})(?:_([0-9]+)|_\{{([0-9]+)\}}|\[([0-9]+)\])", r"\1\2\3", text)


def _find_characters(text: str, decomposition_tag: str) -> str:
    """Return the characters of `text` whose Unicode decomposition starts with `decomposition_tag`."""
    return "".join(
        character for character in text if unicodedata.decomposition(character).startswith(decomposition_tag)
    )


def _check_subscripts(text: str) -> None:
    """Raise unless every subscript is a numeric index after a letter, as in `x₁` and `log₂`."""
    unsupported = _find_characters(re.sub(f"(?<={LETTER_PATTERN})[₀-₉]+", "", text), "<sub>")
    if unsupported:
        raise InputError(
            f"cannot read the subscript {unsupported[0]!r}: expected digits after a letter, as in x₁"
        )


def _replace_superscripts(text: str) -> str:
    """Replace each run of superscripts by an exponent: `e⁻ˣ` becomes `e^(-x)`."""
    superscripts = _find_characters(text, "<super>")
    if not superscripts:
        return text
    for character in _NON_EXPONENTS:
        if character in superscripts:
            raise InputError(f"cannot read {character!r}: variables are scalars, and exponents follow a ^")

    def format_exponent(match: re.Match[str]) -> str:
        if re.match(r"\s*\.?(\^|\*\*)", text[match.end() :]):
            raise InputError(f"a power after the exponent {match[0]!r} is ambiguous; add parentheses")
        exponent = unicodedata.normalize("NFKC", match[0].translate(str.maketrans(_EXPONENT_PUNCTUATION)))
        # The grammar of `sin^2 x` takes a bare integer.
        return f"^{exponent} " if exponent.isdecimal() else f"^({exponent})"

    separators = "".join(_EXPONENT_PUNCTUATION)
    return re.sub(rf"[{superscripts}](?:[\s{separators}]*[{superscripts}])*", format_exponent, text)
