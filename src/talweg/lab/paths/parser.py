"""Parse a formula in mathematical notation. The text is never executed.

sum     = product {("+" | "-") product}
product = signed {("*" | "/") signed | power}
signed  = {"+" | "-"} power
power   = atom ["^" signed]
atom    = number | name | "(" sum ")" | "|" sum "|" | function ["^" number] arguments
        | "frac" "{" sum "}{" sum "}"
"""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NoReturn

from talweg.graph.hyperparameters import format_suggestion
from talweg.lab.errors import InputError
from talweg.lab.paths import autodiff
from talweg.lab.paths.autodiff import FUNCTIONS, Formula, Instruction
from talweg.lab.paths.normalization import LETTER_PATTERN, normalize_formula

MAX_LENGTH = 2000
MAX_DEPTH = 50

_CONSTANTS = {"pi": math.pi, "π": math.pi, "e": math.e}
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}", "|": "|"}
_NUMBER = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_VARIABLE = re.compile(rf"{LETTER_PATTERN}[0-9]*")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|{LETTER_PATTERN}+[0-9]*|\S")
# `z =`, `f(w, b) :=` or `lambda w, b:`. The groups capture the declared variables.
_SIGNATURE = re.compile(r"\s*(?:\w+\s*(?:\(([\w\s,]*)\)\s*)?:?=|lambda\b([\w\s,]*):)")


def parse_formula(text: str) -> Formula:
    """Parse `text` as a function of one or two variables.

    Raises:
        InputError: If `text` is not such a function, or exceeds `MAX_LENGTH` or `MAX_DEPTH`.
    """
    if len(text) > MAX_LENGTH:
        raise InputError(f"the formula has {len(text)} characters, and the limit is {MAX_LENGTH}")
    declared_names, body = _split_signature(normalize_formula(text))
    postfix = _Parser(list(_iter_tokens(body, declared_names))).parse_tokens()
    used_names = {instruction for instruction in postfix if isinstance(instruction, str)}
    # Declared variables keep their order, and the others follow alphabetically.
    variables = [name for name in dict.fromkeys([*declared_names, *sorted(used_names)]) if name in used_names]
    _check_variables(variables)
    return Formula(tuple(variables), tuple(postfix))


def _check_variables(variables: list[str]) -> None:
    if len(variables) not in (1, 2):
        actual = ", ".join(variables) or "none"
        raise InputError(f"a formula needs one or two variables, such as x and y, but this has {actual}")
    # Indices are accepted only as a pair, such as x1 and x2. A single x2 is usually x² pasted as plain text.
    indexed_names = [name for name in variables if name[-1].isdigit()]
    stems = [name.rstrip("0123456789") for name in indexed_names]
    if indexed_names and stems != [stems[0], stems[0]]:
        raise InputError(f"{indexed_names[0]} is ambiguous: write a power with ^, or a product with *")


def _split_signature(text: str) -> tuple[list[str], str]:
    """Return the variables that a leading signature declares, and the text after the signature."""
    signature = _SIGNATURE.match(text)
    if signature is None:
        return [], text
    return re.findall(r"\w+", "".join(signature.groups(""))), text[signature.end() :]


def _iter_tokens(text: str, declared_names: list[str]) -> Iterator[str]:
    """Yield the tokens of `text`, and split concatenated names such as `xy` and `sinx`."""
    words = _TOKEN.findall(text)
    # A letter can be concatenated if it also appears alone. The constant e must follow such a letter, as in
    # xe^y, so that the typo "sine" is not read as sin(e).
    letters = "".join(
        word for word in ["x", "y", *declared_names, *words] if len(word) == 1 and word.isalpha()
    )
    letter_pattern = f"[π{letters.replace('e', '')}]"
    function_names = sorted(FUNCTIONS, key=len, reverse=True)
    known_name = re.compile("|".join([*function_names, "pi", letter_pattern, f"(?<={letter_pattern})e"]))
    for word, next_word in pairwise([*words, ""]):
        stem = word.rstrip("0123456789")
        names = known_name.findall(word)
        if word.lower() in (*FUNCTIONS, "pi", "frac"):
            yield word.lower()
        elif not word[0].isalpha() or _VARIABLE.fullmatch(word):
            yield word
        elif "".join(names) == word:
            yield from names
        elif stem in FUNCTIONS and stem != "log" and next_word not in _CLOSING_BRACKETS:
            yield from (stem, word.removeprefix(stem))  # sin2x, but not exp2(x) or log3 x
        else:
            raise InputError(
                f"the formula has the unknown name {word!r}; {format_suggestion(word, FUNCTIONS)}"
            )


class _Parser:
    """A recursive-descent parser. Each `_parse_*` method appends the instructions of one grammar rule."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = [*tokens, ""]  # the empty token marks the end
        self._index = 0
        self._depth = 0
        self._postfix: list[Instruction] = []
        self._expected_closers = [""]  # one for each open bracket

    def parse_tokens(self) -> list[Instruction]:
        self._parse_sum()
        if self._next_token:
            self._raise_syntax_error("an operator")
        return self._postfix

    @property
    def _next_token(self) -> str:
        return self._tokens[self._index]

    def _consume_token(self) -> str:
        self._index += 1
        return self._tokens[self._index - 1]

    def _accept_token(self, token: str) -> bool:
        """Consume the next token if it is `token`, and return whether it was."""
        if self._next_token != token:
            return False
        self._index += 1
        return True

    def _raise_syntax_error(self, expected: str) -> NoReturn:
        context = " ".join(self._tokens[max(self._index - 5, 0) : self._index])
        location = f"after {context!r}" if context else "at the start"
        actual = repr(self._next_token) if self._next_token else "nothing"
        raise InputError(f"cannot read the formula: expected {expected} {location}, but found {actual}")

    def _parse_sum(self) -> None:
        self._parse_product()
        while self._next_token in ("+", "-"):
            operation = autodiff.ADD if self._consume_token() == "+" else autodiff.SUBTRACT
            self._parse_product()
            self._postfix.append(operation)

    def _parse_product(self) -> None:
        self._parse_signed()
        while True:
            if self._accept_token("/"):
                operation = autodiff.DIVIDE
            elif self._accept_token("*") or self._is_at_implicit_factor():
                operation = autodiff.MULTIPLY
            else:
                return
            self._parse_signed()
            self._postfix.append(operation)

    def _is_at_implicit_factor(self) -> bool:
        """Return whether the next token starts a factor without `*`. A number cannot: `x 2` is a typo."""
        token = self._next_token
        return token[:1].isalpha() or (token in _CLOSING_BRACKETS and token != self._expected_closers[-1])

    def _parse_signed(self) -> None:
        is_negative = False
        while self._next_token in ("+", "-"):
            is_negative ^= self._consume_token() == "-"
        if self._depth > MAX_DEPTH:
            raise InputError(f"the formula nests brackets and powers more than {MAX_DEPTH} deep")
        self._depth += 1
        self._parse_atom()
        if self._accept_token("^"):
            self._parse_signed()
            self._postfix.append(autodiff.POWER)
        self._depth -= 1
        if is_negative:
            self._postfix.append(autodiff.NEGATE)

    def _parse_atom(self) -> None:
        token = self._next_token
        if token in _CLOSING_BRACKETS:
            self._parse_brackets()
        elif token in FUNCTIONS:
            self._parse_call(self._consume_token())
        elif self._accept_token("frac"):
            self._parse_fraction()
        elif token in _CONSTANTS:
            self._postfix.append(_CONSTANTS[self._consume_token()])
        elif _NUMBER.fullmatch(token):
            self._postfix.append(float(self._consume_token()))
        elif token[:1].isalpha():
            self._postfix.append(self._consume_token())
        else:
            self._raise_syntax_error("a number, a variable or a bracket")

    def _parse_brackets(self, argument_count: int = 1) -> None:
        closer = _CLOSING_BRACKETS[self._consume_token()]
        self._expected_closers.append(closer)
        for terminator in [","] * (argument_count - 1) + [closer]:
            self._parse_sum()
            if not self._accept_token(terminator):
                self._raise_syntax_error(repr(terminator))
        self._expected_closers.pop()
        if closer == "|":
            self._postfix.append(FUNCTIONS["abs"])

    def _parse_fraction(self) -> None:
        for _ in range(2):
            if self._next_token != "{":
                self._raise_syntax_error("'{'")
            self._parse_brackets()
        self._postfix.append(autodiff.DIVIDE)

    def _parse_call(self, name: str) -> None:
        power_instructions: list[Instruction] = []
        if self._accept_token("^"):  # sin²x, but not sin⁻¹x, which can mean arcsin
            if not self._next_token.isdecimal():
                self._raise_syntax_error("a positive integer power")
            power_instructions = [float(self._consume_token()), autodiff.POWER]
        operation = FUNCTIONS[name]
        if self._next_token in ("(", "[", "{"):
            self._parse_brackets(operation.arity)
        elif operation.arity > 1:
            self._raise_syntax_error("'('")
        else:  # sin 2x cos y is sin(2x)·cos(y), but √2x is √2·x
            self._parse_signed()
            while name != "sqrt" and self._next_token[:1].isalpha() and self._next_token not in FUNCTIONS:
                self._parse_signed()
                self._postfix.append(autodiff.MULTIPLY)
        self._postfix += [operation, *power_instructions]
