"""Read a formula's tokens into its value, within a counted amount of work.

A variable takes several fixed values, so two expressions are equal if they agree at all of them.
Rational numbers stay exact, and others have 100 digits.
"""

# ruff: noqa: RUF001

import functools
import math
import operator
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import mpmath

from rl_envs._rewards.maths.notation import FUNCTION_NAMES

mp = mpmath.MPContext()
mp.dps = 100

POINTS = 8  # Variables are negative at the last one, which tells |x| from x.
_MOST_BITS = 2**16
_MOST_WORK = 50_000
_DEEPEST = 30
_RELATIONS = ("=", "≈", "∈", "<", "≤", ">", "≥", "≠")
_CLOSERS = {"(": ")]", "[": "])", "{": "}", r"\{": [r"\}"], r"\langle": [r"\rangle"]}
_ENCLOSING = {r"\lfloor": (r"\rfloor", math.floor), r"\lceil": (r"\rceil", math.ceil)}
_CONSTANTS = {r"\pi": +mp.pi, "e": +mp.e, "i": mp.j, r"\infty": mp.inf}
_FUNCTION = re.compile(rf"\\(?!pi|inf|sqrt)(?:{FUNCTION_NAMES})")
_NAME = re.compile(
    r"[^\W\d_].*|\d+_.+|\\(?:var)?(?i:alpha|beta|gamma|delta|epsilon|theta|lambda|mu|rho|sigma|tau"
    r"|phi|psi|omega|ell)"
)


class Unreadable(ValueError):
    """The text is not mathematics that is known here, or is too much work."""


@dataclass(frozen=True)
class Scalar:
    """A number or an expression.

    Attributes:
        values: One for a constant, or else one for each of the `POINTS`.
        form: How it is written. An `expression` leaves something to work out.
        literal: The digits of an integer or a decimal.
        suffix: `%` or `°`, which is not applied to the values.
    """

    values: tuple[Any, ...]
    form: Literal["integer", "decimal", "fraction", "name", "expression"] = "expression"
    literal: str = ""
    suffix: str = ""


@dataclass(frozen=True)
class Compound:
    """Several values. The `kind` is their brackets, `set`, `matrix`, `:`, or a relation's signs."""

    kind: str
    items: tuple["Scalar | Compound", ...]


Value = Scalar | Compound


def evaluate(tokens: list[str]) -> Value:
    parser = _Parser(tokens)
    try:
        items = parser.items()
        parser.expect("")
    except (ArithmeticError, TypeError, ValueError) as error:
        raise Unreadable from error
    return items[0] if len(items) == 1 else Compound("set", items)


class _Parser:
    """Recursive descent, with a method for each level of precedence, loosest first."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = [*tokens, ""]
        self._at = self._work = self._depth = 0
        self._sign = 1  # What ± stands for in this reading.
        self._has_both_signs = self._is_in_bars = False

    @property
    def _next(self) -> str:
        return self._tokens[self._at]

    def _take(self, *choices: str) -> str | None:
        if (token := self._next) not in choices:
            return None
        self._at += bool(token)
        self._spend(1)
        return token

    def expect(self, *choices: str) -> str:
        if (token := self._take(*choices)) is None:
            raise Unreadable
        return token

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise Unreadable

    def items(self, *, splits_signs: bool = True) -> tuple[Value, ...]:
        """Values with commas between them. One that has a ± is read twice, and gives two."""
        found = []
        while True:
            start = self._at
            found.append(self._relation())
            if splits_signs and self._has_both_signs:
                self._at, self._sign = start, -1
                found.append(self._relation())
                self._has_both_signs, self._sign = False, 1
            if not self._take(",", ";"):
                return tuple(found)

    def _relation(self) -> Value:
        sides = [self._joined("∪", "set")]
        signs = ""
        while sign := self._take(*_RELATIONS):
            side = self._joined("∪", "set")
            is_name = isinstance(sides[-1], Scalar) and sides[-1].form == "name"
            if sign != "≈" or is_name:  # In `1/3 ≈ 0.33`, the answer is the exact value.
                sides.append(side)
                signs += "=" if sign in "≈∈" else sign
        if signs and set(signs) <= set(">≥"):
            return Compound(signs[::-1].translate(str.maketrans(">≥", "<≤")), tuple(sides[::-1]))
        return Compound(signs, tuple(sides)) if signs else sides[0]

    def _joined(self, sign: str, kind: str) -> Value:
        parts: list[Value] = []
        while not parts or self._take(sign):
            parts.append(self._joined(":", ":") if sign == "∪" else self._sum())
        return parts[0] if len(parts) == 1 else Compound(kind, tuple(parts))

    def _sum(self) -> Value:
        value = self._signed(self._product)
        while self._next in ("+", "-", "±", "∓"):
            value = self._apply(operator.add, value, self._signed(self._product))
        return value

    def _signed(self, read: Callable[[], Value]) -> Value:
        sign = self._take("+", "-", "±", "∓") or "+"
        self._has_both_signs |= sign in "±∓"
        value = read()
        if {"+": 1, "-": -1, "±": self._sign, "∓": -self._sign}[sign] > 0:
            return value
        return replace(_scalar(value), values=tuple(-one for one in _scalar(value).values))

    def _product(self) -> Value:
        value = self._side_by_side()
        while sign := self._take("*", "/"):
            other = self._signed(self._side_by_side)
            value = (
                self._apply(operator.mul, value, other) if sign == "*" else self._over(value, other)
            )
        return value

    def _side_by_side(self, *, until_function: bool = False) -> Value:
        value = self._power()
        while self._starts_factor() and not (until_function and _FUNCTION.fullmatch(self._next)):
            is_mixed = self._next == r"\frac" and _scalar(value).form == "integer"
            other = _scalar(self._power())
            if (
                is_mixed
                and not _scalar(value).suffix
                and other.form == "fraction"
                and 0 < other.values[0] < 1
            ):
                value = replace(self._apply(operator.add, value, other), form="fraction")
            else:
                value = self._apply(operator.mul, value, other)
        return value

    def _starts_factor(self) -> bool:
        token = self._next
        if token[:1].isdigit():  # `(x+1)2` is a product, and `3 4` is two guesses.
            return self._tokens[self._at - 1] in (")", "!")
        is_closer = token.startswith((r"\}", r"\rfloor", r"\rceil", r"\rangle", r"\cr", r"\end"))
        is_opener = token in ("(", "[", "{") or (token == "|" and not self._is_in_bars)
        return is_opener or token[:1].isalpha() or (token[:1] == "\\" and not is_closer)

    def _power(self) -> Value:
        value = self._argument()
        while sign := self._take("!", "^", "%", "°"):
            if sign == "!":
                value = self._apply(_factorial, value)
            elif sign == "^":
                is_tower = self._tokens[self._at + 1 : self._at + 2] == ["^"]
                exponent = self._nested(self._power) if is_tower else self._signed(self._argument)
                value = self._apply(_raised, value, exponent)
            else:
                value = replace(_scalar(value), suffix=sign)
        return value

    def _atom(self) -> Value:
        token = self.expect(self._next)
        if token in _CLOSERS:
            items = self.items(splits_signs=token == r"\{")
            kind = token + self.expect(*_CLOSERS[token])
            if len(items) == 1 and kind in ("()", "[]", "{}", r"\{\}"):
                return items[0]
            return Compound("set" if "{" in kind else kind, items)
        if token in _CONSTANTS:
            return Scalar((_CONSTANTS[token],))
        if _NAME.fullmatch(token):
            return Scalar(_values_of(token.lower() if token[3:].isalpha() else token), "name")
        if token.lstrip(".")[:1].isdigit() or r"\overline{" in token:
            return Scalar((_number(token),), "integer" if token.isdigit() else "decimal", token)
        if token == r"\frac":
            return self._over(self._argument(), self._argument())
        if token == r"\binom":
            return self._apply(_binomial, self._argument(), self._argument())
        if token == r"\sqrt":
            degree = self._argument() if self._next == "[" else Scalar((Fraction(2),))
            return self._apply(_root, self._argument(), degree)
        if token == "|" or token in _ENCLOSING:
            closer, function = _ENCLOSING.get(token, ("|", None))
            outer, self._is_in_bars = self._is_in_bars, token == "|"
            inner = self._sum()
            self._is_in_bars = outer
            self.expect(closer)
            return self._apply(functools.partial(_rounded, function) if function else abs, inner)
        if re.fullmatch(r"\\begin\{[pb]?matrix\}", token):
            return self._matrix(token.replace("begin", "end"))
        return self._function(token)

    def _argument(self) -> Value:
        return self._nested(self._atom)

    def _nested(self, read: Callable[[], Value]) -> Value:
        # Python's own limit on recursion would depend on how deep the caller already is.
        self._depth += 1
        if self._depth > _DEEPEST:
            raise Unreadable
        value = read()
        self._depth -= 1
        return value

    def _matrix(self, end: str) -> Value:
        rows = []
        while not self._take(end):
            rows.append(self._joined("&", "row"))
            self._take(r"\cr")
        return Compound("matrix", tuple(rows))

    def _function(self, token: str) -> Value:
        if not _FUNCTION.fullmatch(token):
            raise Unreadable
        name = token[1:].replace("arc", "a")
        base = self._argument() if self._take("_") else Scalar((Fraction(10),))
        power = self._signed(self._argument) if self._take("^") else None
        if isinstance(power, Scalar) and power.values == (-1,) and hasattr(mp, f"a{name}"):
            name, power = f"a{name}", None
        is_enclosed = self._next in ("(", "{")
        inner = self._argument() if is_enclosed else self._side_by_side(until_function=True)
        if name == "log":
            value = self._apply(lambda x, to: mp.log(x, to), inner, base)
        else:
            value = self._apply(
                lambda x: getattr(mp, name)(x if name == "ln" else _small(x)), inner
            )
        return value if power is None else self._apply(_raised, value, power)

    def _over(self, top: Value, bottom: Value) -> Scalar:
        is_fraction = all(
            one.form == "integer" and not one.suffix for one in map(_scalar, (top, bottom))
        )
        value = self._apply(operator.truediv, top, bottom)
        return replace(value, form="fraction") if is_fraction else value

    def _apply(self, function: Callable[..., Any], *operands: Value) -> Scalar:
        columns = [in_plain_units(_scalar(one)).values for one in operands]
        results = []
        for point in range(max(map(len, columns))):
            arguments = [column[point % len(column)] for column in columns]
            if not all(isinstance(one, Fraction) for one in arguments):
                arguments = [mp.convert(one) for one in arguments]
            results.append(function(*arguments))
            if (bits := _bits(results[-1])) > _MOST_BITS:
                raise Unreadable
            # The cost of long multiplication and of a greatest common divisor is quadratic.
            self._spend(10 + (max([bits, *map(_bits, arguments)]) // 1024) ** 2)
        return Scalar(tuple(results))


def in_plain_units(value: Scalar) -> Scalar:
    """With its per cent sign or its degrees applied."""
    if not value.suffix:
        return value
    scaled = (one / 100 if value.suffix == "%" else mp.radians(one) for one in value.values)
    return Scalar(tuple(scaled), value.form)


def _scalar(value: Value) -> Scalar:
    if not isinstance(value, Scalar):
        raise Unreadable
    return value


@functools.lru_cache(maxsize=256)
def _values_of(name: str) -> tuple[Fraction, ...]:
    draw = random.Random(name)
    values = [Fraction(int(draw.random() * 12 * 10007) + 1000, 10007) for _ in range(POINTS)]
    return (*values[:-1], -values[-1])


def _number(token: str) -> Fraction:
    if repeating := re.fullmatch(r"(\d*\.(\d*))\\overline\{(\d+)\}", token):
        start, places, period = repeating.groups()
        cycle = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(places))
        return Fraction(f"0{start}") + cycle
    _small(int(token.lower().partition("e")[2] or 0))
    return Fraction(token)


def _bits(number: Any) -> int:
    if isinstance(number, Fraction):
        return max(number.numerator.bit_length(), number.denominator.bit_length())
    return abs(mp.mag(number)) if mp.isnormal(number) else 0


def _small(number: Any) -> Any:
    """Checked before an operation whose result would otherwise be too large to compute."""
    if not abs(number) <= 5000:
        raise Unreadable
    return number


def _is_whole(number: Any) -> bool:
    return isinstance(number, Fraction) and number.denominator == 1


def _raised(base: Any, exponent: Any) -> Any:
    if not abs(exponent) * max(1, _bits(base) - 1) <= _MOST_BITS:
        raise Unreadable
    return base ** int(exponent) if _is_whole(exponent) else mp.power(base, exponent)


def _root(number: Any, degree: Any) -> Any:
    if degree % 2 == 1 and not number.imag and number.real < 0:
        return -_raised(-number, 1 / degree)
    return _raised(number, 1 / degree)


def _factorial(number: Any) -> Any:
    if _is_whole(_small(number)):
        return Fraction(math.factorial(int(number)))
    return mp.factorial(number)


def _binomial(top: Any, bottom: Any) -> Any:
    if _is_whole(_small(top)) & _is_whole(_small(bottom)):
        return Fraction(math.comb(int(top), int(bottom)))
    return mp.binomial(top, bottom)


def _rounded(function: Callable[[Any], int], number: Any) -> Fraction:
    if not isinstance(number, Fraction):  # A logarithm may fall just short of a whole number.
        number = Fraction(int(mp.nint(number * 10**50)), 10**50)
    return Fraction(function(number))
