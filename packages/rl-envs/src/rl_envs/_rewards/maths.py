"""The reward for mathematics: Math-Verify on the final answer, with numbers compared relatively."""

import json
import math
import re
import threading
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rl_envs._chat.conversation import Response
from rl_envs._errors import InputError, shown
from rl_envs._prompts.prompt import Prompt
from rl_envs._rewards.base import Rule
from rl_envs._rewards.matching import unusable

_SECONDS = 5
_DIGITS = 6

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|$)", re.DOTALL)
# "The answer is 4" and "#### 4" mark an answer. "The answer is right" and a heading do not.
_MARK = re.compile(
    r"\banswer(?:\s+is\b|[*\s]*:)[:*\s]*(?=[-−+\d$\\(]|\.\d)|####(?= *[-$]*[\d,./]+ *$)",
    re.IGNORECASE | re.MULTILINE,
)
_SCIENTIFIC = re.compile(
    r"(?<![\w/^.}])(\d+(?:\.\d*)?|\.\d+)"
    r"(?:[eE]([-+]?\d{1,3})|\s*(?:[×x*·]|\\times|\\cdot)\s*10(?:\^|\*\*)"
    r"(?:([-+]?\d{1,3})|\{([-+]?\d{1,3})\}|\(([-+]?\d{1,3})\)))(?![\d^]|\.\d)"
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")


class MathReward(Rule):
    def __init__(self) -> None:
        super().__init__("math")
        try:
            import math_verify  # noqa: F401
        except ImportError as error:
            raise InputError(
                f"the reward 'math' needs math-verify ({error}); install the `math` extra, or "
                "run `pip install math-verify`"
            ) from None

    def _unmet_need(self, prompt: Prompt) -> str | None:
        return unusable(_unwrapped(prompt.label), prompt)

    def _score(self, prompt: Prompt, response: Response) -> bool:
        from math_verify import parse
        from math_verify.errors import TimeoutException
        from math_verify.utils import timeout

        # math-verify keeps time with a signal, which only the main thread can do.
        seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
        label = str(_unwrapped(prompt.label)).rpartition("####")[2]  # As in GSM8K.
        expected = parse(_marked(_plain_numbers(label)), parsing_timeout=seconds)
        if not expected:
            raise ValueError(f"the label {shown(prompt.label)} holds no mathematics")
        given = parse(_final_answer(_plain_numbers(response.plain_final)), parsing_timeout=seconds)
        try:
            return bool(given) and _agree(expected, given, seconds, timeout(seconds))
        except TimeoutException:
            return False


def _unwrapped(label: Any) -> Any:
    """OlympiadBench keeps its answer in a list of one, and Skywork-OR1 in that list's JSON."""
    if isinstance(label, str) and label.startswith('["'):
        with suppress(ValueError):
            label = json.loads(label)
    return label[0] if isinstance(label, list) and len(label) == 1 else label


def _plain_numbers(text: str) -> str:
    """Write out `1e-7` and `4 × 10⁻⁷`, which Math-Verify would read as e - 7 and as 4."""

    def written_out(match: re.Match[str]) -> str:
        exponent = next(group for group in match.groups()[1:] if group)
        return format(Decimal(f"{match[1]}e{exponent}"), "f")

    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda m: f"^{{{m[0].translate(_SUPERSCRIPTS)}}}", text)
    return _SCIENTIFIC.sub(written_out, text)


def _marked(text: str) -> str:
    """Mark bare LaTeX as mathematics; unmarked, `2\\sqrt{3}` would be read as 2."""
    is_marked = re.search(r"\\boxed|\\fbox|(?<!\\)\$.+\$|(?<!\\)\\[(\[]", text, re.DOTALL)
    return text if is_marked else f"\\boxed{{{text.strip()}}}"


def _final_answer(text: str) -> str:
    """From the last mark on. Math-Verify alone prefers some kinds of mark, wherever they stand."""
    if tagged := _TAGGED.findall(text):
        is_prose = re.search(r"(?<![\\\w])[A-Za-z]{2,} ", tagged[-1].strip())
        if not is_prose:
            return _marked(tagged[-1])
        text = tagged[-1]
    if not (marks := list(_MARK.finditer(text))):
        return text
    rest = text[marks[-1].end() :]
    if "\\boxed" in rest:
        return rest
    line = rest.partition("\n")[0].rstrip(". *")
    is_bare_latex = re.search(r"\\[a-z]{2}", line) and not re.search(
        r"(?<![\\\w{])[A-Za-z]{2}", line
    )
    return _marked(line) if is_bare_latex else f"The final answer is {rest}"


def _agree(expected: list[Any], given: list[Any], seconds: int | None, limited: Any) -> bool:
    from math_verify import verify

    if (verdict := limited(_numbers_agree)(expected[0], given[0])) is not None:
        return verdict
    # Math-Verify rounds to a number of decimal places, so ask for more if a number is small.
    zeros = max(_leading_zeros(expected[0]), _leading_zeros(given[0]))
    return verify(expected, given, float_rounding=_DIGITS + zeros, timeout_seconds=seconds)


def _leading_zeros(expression: Any) -> int:
    from sympy import Float

    numbers = expression.atoms(Float) if hasattr(expression, "atoms") else ()
    return max([0, *(-Decimal(str(number)).adjusted() - 1 for number in numbers if number)])


def _numbers_agree(expected: Any, given: Any) -> bool | None:
    """The verdict on two real numbers, or `None` to leave it to Math-Verify."""
    from sympy import Expr, Float, UnevaluatedExpr

    pair = (expected, given)
    if not all(isinstance(one, Expr) and not one.is_Matrix and one.is_number for one in pair):
        return None
    try:
        a, b = (float(one.doit().evalf(20, chop=False)) for one in pair)
    except Exception:  # It is complex, or sympy fails on what the model wrote.
        return None
    gap, size = abs(a - b), max(abs(a), abs(b))
    if not math.isfinite(gap):
        return None
    if not any(one.has(Float) for one in pair):
        is_percentage = any(one.has(UnevaluatedExpr) for one in pair)  # 9% may stand for 9.
        is_tiny = 0 < min(abs(a), abs(b)) < 1e-6
        return False if is_tiny and not is_percentage and gap > 1e-12 * size else None
    allowed = [1e-12 * size, min(0.5, size) * 10**-_DIGITS]
    for one in pair:
        # A decimal with enough digits stands for whatever rounds to it.
        if isinstance(one, Float):
            _, digits, exponent = Decimal(repr(float(one))).normalize().as_tuple()
            if len(digits) >= _DIGITS and int(exponent) < 0:
                allowed.append(0.5 * 10 ** int(exponent))
    return gap <= max(allowed)
