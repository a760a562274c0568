"""Bring the many ways to write mathematics, in LaTeX, Unicode and plain text, to one."""

# ruff: noqa: RUF001

import re
import unicodedata

LONGEST_ANSWER = 1000
FUNCTION_NAMES = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|exp|log|ln|pi|inf(?:ty|inity)?"
# Words that follow a number as a unit does, but change its value.
MULTIPLIERS = (
    "(?:hundred|thousand|[mb]illion|trillion|lakh|crore|dozen)s?|squared|cubed|factorial|and a half"
    "|halves|thirds|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths"
)

_TEXT = r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it|sf)|mbox|operatorname|boldsymbol|boxed) ?"
_SCALES = {"thousand": 3, "million": 6, "billion": 9}
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": "*", "·": "*", "⋅": "*", "÷": "/", "⁄": "/", "~": " ", "∅": r"\{\}"}
    | {
        "√": r"\sqrt ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "θ": r"\theta ",
    }
    | dict.fromkeys("€£¥₹", "")
)
_COMMANDS = {
    "*": "cdot times ast",
    "/": "div",
    "≤": "le leq leqslant",
    "≥": "ge geq geqslant",
    "<": "lt",
    ">": "gt",
    "≠": "ne neq",
    "≈": "approx",
    "∈": "in",
    "±": "pm",
    "∓": "mp",
    "∪": "cup",
    "°": "degree",
    "|": "vert lvert rvert",
    r"\{\}": "emptyset varnothing",
    r"\frac ": "dfrac tfrac cfrac",
    r"\binom ": "dbinom tbinom",
    " ": "left right big Big bigl bigr Bigl Bigr displaystyle large Large quad qquad",
}
_SPELLING = {f"\\{name}": to for to, names in _COMMANDS.items() for name in names.split()}
_SPELLING |= {"\\\\": r" \cr ", r"\%": "%", "**": "^", "$": "", r"\$": ""}
_SPELLING |= {"<=": "≤", ">=": "≥", " !=": "≠"}
_SPELLING |= {f"\\{mark}": "" for mark in "!()[]"} | {f"\\{mark}": " " for mark in ",;: "}
_REWRITES = [
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})", "°"),
    (r"\\mathbb ?\{?R\}?", r"(-\\infty,\\infty)"),
    (rf"(?<![\\a-zA-Z])({FUNCTION_NAMES})(?![a-zA-Z])", r"\\\1"),
    (r"\\inf(?:inity)?\b", r"\\infty"),
    (r"(?<=\d)(?:\^\{ ?(?:st|nd|rd|th) ?\}|st|nd|rd|th)$|(?<=°) ?[CF]$|^≈ ?", ""),
    (r"\((\d+)\)_", r"\1_"),
    (r"\{([^{}]+)\\over\b([^{}]+)\}", r"\\frac{\1}{\2}"),
    (rf"(?i)^([\d.]+) ({'|'.join(_SCALES)})$", lambda m: f"{m[1]}e{_SCALES[m[2].lower()]}"),
    (r" ?\bpercent\b", "%"),
    (r" ?\(or ([^()]+)\)$", r", \1"),
    (r",? ?\b(?:and|or)\b", ","),
    (r"\\(frac|binom) ?(\d)", r"\\\1{\2}"),  # As TeX does, take one digit for an argument.
    (r"(\\(?:frac|binom) ?\{\d+\}) ?(\d)", r"\1{\2}"),
    (r"(?<![\d.^/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 2 1/2
    (r"(?<![\w.^/])(\d+)/(\d+)(?= ?[a-z(\\])", r"\\frac{\1}{\2}"),  # 2/3 x is two thirds of x.
    # 12 500, then 4 x 10^-7 and 10^-7.
    (r"(?<![\d.,^_])\d{1,3}(?: \d{3})+(?!\d)", lambda number: number[0].replace(" ", "")),
    (r"(?<![\w/^.}])([\d.]+) ?[x*] ?10 ?\^ ?(?:[{(]([-+]?\d+)[})]|([-+]?\d+))", r"\1e\2\3"),
    (r"(?<![\w/^.}])10\^(?:\{(-\d+)\}|(-\d+))", r"1e\1\2"),
]
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_UNIT_WORD = (
    r"(?:(?<=[ /])[A-Za-z]{4,}|m/s|[ckm]m|[km]g|m[lL]|ft|in|lbs?|oz|hrs?|min|mph|sq|per|day)\b\.?"
)
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%°])|(?<=\\pi)|(?<=\\circ))(?: ?{_TEXT}\{{([A-Za-z ./()-]+)(?:\^\d)?\}}"
    rf"|[ /]?((?<![a-z]){_UNIT_WORD}(?:[ /]{_UNIT_WORD}|/[hs])*))(?:\^\{{?[23]\}}?)? ?(?=,|$)"
)
_NO_UNIT = re.compile(
    rf"\b(?:(?i:{MULTIPLIERS})|{FUNCTION_NAMES}|or|not|wrong|incorrect|percent|[eikxyz]"
    r"|(?:plus|minus|times) \w+)\b"
)
_TOKEN = re.compile(
    r"\d*\.\d*\\overline\{\d+\}"  # a repeating decimal
    r"|(?:\d+|[a-zA-Z])_(?:\{[^{}]*\}|\d+|[a-zA-Z])"  # 52_8, a_1
    r"|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
    r"|\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\\.|[a-zA-Z]\([a-z](?:,[a-z])*\)"
    r"|[a-zA-Z]{4,}|[A-Z]{2,3}|\S"  # Fewer small letters than that are a product.
)


def normalized(text: str) -> tuple[str, str]:
    """The text in one spelling, and apart from it the unit that it ends with, if any."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", r"^{\g<0>}", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub(r"(?<=\\\\)\[[\d.]+(?:pt|ex|em|mm)\]|\\(?:text)?color\{\w+\}", "", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    is_money = r"\$" in text or text.count("$") == 1
    units = [""]
    text = re.sub(r"(?<=\d)(?:,\\! *|\{,\})(?=\d{3})", "", text)
    text = re.sub(r"\\[a-zA-Z]+|\\.|[<>]=| !=|\*\*|\$", lambda m: _SPELLING.get(m[0], m[0]), text)
    text = re.sub(rf"{_TEXT}\{{([^{{}}^]*\d[^{{}}]*| ?(?:and|or) ?)\}}", r" \1 ", text)
    text = " ".join(text.split()).strip("*\"' ").removesuffix(".").strip('" ')

    def without_unit(match: re.Match[str]) -> str:
        if _NO_UNIT.search(match[1] or match[2]):
            return match[0]
        units.append(match[1] or match[2])
        return ""

    text = _UNIT.sub(without_unit, re.sub(r",? (?:and|or) ", ", ", text))
    for _ in range(2):  # Twice, for `\textbf{\text{B}}`.
        text = " ".join(re.sub(rf"{_TEXT}\{{([^{{}}]*)\}}", r" \1 ", text).split())
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    text = "=".join(map(_without_thousands, text.split("=")))
    return text, "degrees" if text.endswith("°") else "dollars" if is_money else units[-1]


def _without_thousands(side: str) -> str:
    if re.search(r"[(\[]|\\\{", side) and ",000" not in side:
        return side  # In brackets, `12,102` is two numbers.
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), side)


def tokens_of(text: str) -> list[str]:
    """The tokens of normalized text, less any braces around a single one."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token == "}" and tokens[-2:-1] == ["{"]:
            del tokens[-2]
        else:
            tokens.append(re.sub(r"[{} ]", "", token) if "_" in token else token)
    return tokens
