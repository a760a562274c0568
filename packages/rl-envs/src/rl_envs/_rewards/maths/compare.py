"""Whether one answer says what the label says."""

import functools
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rl_envs._rewards.maths.evaluate import (
    POINTS,
    Compound,
    Scalar,
    Unreadable,
    Value,
    evaluate,
    in_plain_units,
    mp,
)
from rl_envs._rewards.maths.notation import LONGEST_ANSWER, normalized, tokens_of
from rl_envs._rewards.maths.prose import GUESSING

_DIGITS = 6
_NUMBERS = ("integer", "decimal", "fraction")
# A letter, perhaps with its option's text, in which an `A` or an `I` may be just a word.
_CHOICE = re.compile(r"[(\[]? ?([A-J]) ?[)\]]?|\(?([A-J])(?:[).:]| - | (?=\()) ?(?![ ,])(.+)")
_ANOTHER_CHOICE = re.compile(
    r"(?<![a-z] )\b[A-H]\b(?! [a-z]{3})|\b[A-J][).:]|^is (?:not|wrong|incorrect)"
    rf"|\b(?:Or|else|is|{GUESSING}) [A-H]\b"
)
_POINT = re.compile(r"x ?=([^,=]+), ?y ?=([^,=]+)(?:, ?z ?=([^,=]+))?")

_normalized = functools.lru_cache(maxsize=64)(normalized)


def is_words(label: str) -> bool:
    """Whether the label is a word or a name, which has no value and is compared as text."""
    return bool(re.fullmatch(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*", _normalized(label)[0]))


def is_right(answer: str, label: str, question: str) -> bool:
    if max(len(answer), len(label)) > LONGEST_ANSWER:
        return answer.split() == label.split()
    expected, expected_unit = _normalized(label)
    if (metric := re.search(r"(?<=\d) ([mgshL])[²³]?\W*$", answer)) and metric[1] not in expected:
        answer = rf"{answer[: metric.start()]}\text{{{metric[1]}}}"  # No variable, so a unit.
    given, unit = _normalized(answer)
    if not _same_unit(unit, expected_unit):
        return False
    if is_words(label):
        said = given.casefold().strip("()!. ")
        return expected.casefold() in (said, re.sub("^(?:an?|the) ", "", said))
    if (choice := _CHOICE.fullmatch(expected)) and choice[1]:
        chosen = _CHOICE.fullmatch(given.upper() if len(given) < 4 else given)
        if chosen is None or _ANOTHER_CHOICE.search(chosen[3] or ""):
            return False
        return (chosen[1] or chosen[2]) == choice[1]
    if not _CHOICE.fullmatch(expected):  # `(B) 18` gives 18.
        given = re.sub(r"^\(?[A-E][).] (?=[-\d\\])", "", given)
    if expected.startswith("(") and (point := _POINT.fullmatch(given)):
        given = f"({', '.join(filter(None, point.groups()))})"
    tokens, expected_tokens = tokens_of(given), tokens_of(expected)
    # `2e-1` and `2e - 1` differ as tokens.
    if tokens == expected_tokens or given == re.sub(r" ?([-+]) ?", r"\1", expected):
        return True
    try:
        is_equal = _same(_value_of(tokens), evaluate(expected_tokens))
    except (Unreadable, ZeroDivisionError):
        return False
    return is_equal and not _repeats(question, tokens, expected_tokens)


def _value_of(tokens: list[str]) -> Value:
    """The left of `f'(x) = 2x` or `9 x 2 = 18` need not be readable, if it offers no answer."""
    try:
        return evaluate(tokens)
    except Unreadable:
        if tokens.count("=") != 1:
            raise
        at = tokens.index("=")
        if set(tokens[:at]) & {*",;<>≤≥≠!?", r"\not"}:
            raise
        return evaluate(tokens[at + 1 :])


def _repeats(question: str, answer: list[str], label: list[str]) -> bool:
    """Whether the answer is the question's own formula, such as the one to simplify."""
    operands, wanted = (sorted(filter(_is_operand, one)) for one in (answer, label))
    if len(answer) < 2 + (answer[0] == "-" or answer[-1] in "%°") or operands == wanted:
        return False
    if "=" in answer and len(operands) == 2:  # `x = 5` leaves nothing to work out.
        return False
    asked = tokens_of(_normalized(question)[0])
    return f" {' '.join(answer)} " in f" {' '.join(asked)} ".replace(". ", " ")


def _is_operand(token: str) -> bool:
    return token[-1].isalnum() and token[0] != "\\"


def _same_unit(one: str, other: str) -> bool:
    """Either may be left out, or be the other's abbreviation."""
    short, long = sorted(
        (
            re.sub(r"\b(?:square|sq|cubic|units?|per)\b|\Bs\b|\W", "", u.lower())
            for u in (one, other)
        ),
        key=len,
    )
    if short == "m":  # Not miles or minutes.
        return long == "m" or long.startswith("met")
    return bool(re.match(".*?".join(short[:4]), long))


def _same(given: Value, expected: Value) -> bool:
    given, expected = _as_interval(given), _as_interval(expected)
    name, wanted = _assigned(expected)
    if isinstance(given, Compound) and given.kind == "set" and isinstance(wanted, Scalar):
        # `1/4 or 0.25` is one answer, twice.
        return all(_same(one, expected) for one in given.items)
    if isinstance(given, Compound) and _is_equation(given):
        given_name, stated = _assigned(given)
        if not _is_equation(expected):
            # `6 * 7 = 42` and `a + b = 42` state their last side. `x + y - 4 = 0` does not.
            first, last = given.items[0], given.items[-1]
            is_zero = isinstance(last, Scalar) and last.values == (0,)
            is_curve = is_zero and given_name is None and _varies(first)
            numbers = [one for one in given.items if isinstance(one, Scalar) and one.literal]
            # `17 = 18` is two guesses.
            is_true = all(_same_scalar(one, numbers[0]) for one in numbers[1:])
            return is_true and not is_curve and _same(last, expected)
        if name is not None and given_name is not None and name.values == given_name.values:
            return _same(stated, wanted)
        if name is not None and not _varies(wanted):
            return False  # `2x = 10` has yet to be solved.
    elif name is not None:
        return _same(given, wanted)
    if isinstance(given, Scalar) and isinstance(expected, Scalar):
        return _same_scalar(given, expected)
    if isinstance(given, Scalar) or isinstance(expected, Scalar):
        return False
    if given.kind != expected.kind or len(given.items) != len(expected.items):
        return False
    if given.kind in ("=", "<", "≤", "≠") and _in_proportion(given, expected):
        return True
    names = {_assigned(one)[0] for one in expected.items}
    given_names = {_assigned(one)[0] for one in given.items}
    # The order is all that tells `1, 2` for `x = 1, y = 2` from `2, 1`.
    if given.kind == "set" and not (len(names) > 1 and None in given_names):
        return _same_in_any_order(given.items, expected.items)
    return all(map(_same, given.items, expected.items))


def _same_in_any_order(given: Sequence[Value], expected: Sequence[Value]) -> bool:
    left = list(given)
    for wanted in expected:
        if (match := next((one for one in left if _same(one, wanted)), None)) is None:
            return False
        left.remove(match)
    return True


def _is_equation(value: Value) -> bool:
    return isinstance(value, Compound) and set(value.kind) == {"="}


def _is_name(value: Value) -> bool:
    return isinstance(value, Scalar) and value.form == "name" and value.values[0] > 0


def _varies(value: Value) -> bool:
    return len(value.values) > 1 if isinstance(value, Scalar) else any(map(_varies, value.items))


def _assigned(value: Value) -> tuple[Any, Value]:
    """The `x` and the 5 of `x = 5`, or else `None` and the whole."""
    if isinstance(value, Compound) and _is_equation(value):
        first = value.items[0]
        if _is_name(first):
            return first, value.items[-1]
        if isinstance(first, Compound) and all(map(_is_name, first.items)):  # `(x, y) = (1, 2)`
            return Scalar(first.items), value.items[-1]
    return None, value


def _as_interval(value: Value) -> Value:
    """`2 < x ≤ 5` as `x ∈ (2, 5]`."""
    if isinstance(value, Scalar) or not set(value.kind) <= set("<≤"):
        return value
    signs, sides = value.kind, value.items
    if len(sides) == 2 and _is_name(sides[0]):
        signs, sides = f"<{signs}", (Scalar((-mp.inf,)), *sides)
    elif len(sides) == 2:
        signs, sides = f"{signs}<", (*sides, Scalar((mp.inf,)))
    if len(sides) != 3 or not _is_name(sides[1]) or _varies(sides[0]) or _varies(sides[2]):
        return value
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Compound("=", (sides[1], Compound(brackets, sides[::2])))


def _in_proportion(given: Compound, expected: Compound) -> bool:
    """Whether one relation is the other with its terms moved, or multiplied through."""
    sides = [side.values for side in (*given.items, *expected.items) if isinstance(side, Scalar)]
    if len(sides) < 4 or not _varies(expected):
        return False
    rows = ([mp.convert(side[at % len(side)]) for side in sides] for at in range(POINTS - 1))
    first, *others = ((a - b) / (c - d) for a, b, c, d in rows)
    keeps_direction = given.kind in "=≠" or (not first.imag and first.real > 0)
    return bool(first) and keeps_direction and all(_equal(first, other) for other in others)


def _same_scalar(given: Scalar, expected: Scalar) -> bool:
    if expected.form in _NUMBERS:  # A number's label wants the number, and no sum to work out.
        is_whole = expected.values[0].denominator == 1 and "%" not in given.suffix + expected.suffix
        if given.form not in _NUMBERS or (is_whole and given.form == "fraction"):
            return False
    # 9% may stand for 9, or for 0.09.
    is_scaled = {given.suffix, expected.suffix} == {"%", ""}
    if is_scaled and _same_values(in_plain_units(given), in_plain_units(expected)):
        return True
    return _same_values(given, expected)


def _same_values(given: Scalar, expected: Scalar) -> bool:
    if len(given.values) == len(expected.values) == 1:
        a, b = given.values[0], expected.values[0]
        decimals = [one for one in (given, expected) if one.form == "decimal"]
        decimals = [one for one in decimals if one.values[0].denominator > 1]
        if _equal(a, b) or not decimals:
            return _equal(a, b)
        a, b = mp.convert(a), mp.convert(b)
        allowed = min(0.5, max(abs(a), abs(b))) * mp.mpf(10) ** -_DIGITS
        return abs(a - b) <= max(allowed, *map(_rounding, decimals))
    for at in range(POINTS):
        a, b = (one.values[at % len(one.values)] for one in (given, expected))
        # At negative values a root or a logarithm may leave the reals, where its laws differ.
        if not _equal(a, b) and not (at == POINTS - 1 and (a.imag or b.imag)):
            return False
    return True


def _rounding(decimal: Scalar) -> Any:
    """A decimal with enough digits stands for whatever rounds to it."""
    if not decimal.literal or "overline" in decimal.literal:
        return 0
    _, digits, exponent = Decimal(decimal.literal).as_tuple()
    return mp.mpf(10) ** exponent / 2 if len(digits) >= _DIGITS else 0


def _equal(a: Any, b: Any) -> bool:
    if a == b or (isinstance(a, Fraction) and isinstance(b, Fraction)):
        return a == b
    a, b = mp.convert(a), mp.convert(b)
    return mp.isfinite(a - b) and abs(a - b) <= max(abs(a), abs(b)) * mp.mpf(10) ** -80
