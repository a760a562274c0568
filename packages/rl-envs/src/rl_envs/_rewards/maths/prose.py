"""Tell the words of a sentence from its mathematics, and find what it states."""

# ruff: noqa: RUF001

import re
from collections.abc import Iterator

from rl_envs._rewards.maths.notation import FUNCTION_NAMES, MULTIPLIERS

GUESSING = "maybe|perhaps|possibly|alternatively|(?:could|might)(?: also)? be"
SENTENCE_END = re.compile(r"(?<=[.!?。])(?<!\b[MDR][rs]\.)(?<!\bMrs\.)\s+(?=[A-Z])(?!Or\b)")

# The first group is what only looks like a word. `and` and `or` join the parts of one answer.
_WORD = re.compile(
    r"⇒|=>|\\(?:Rightarrow|implies)\b|"
    rf"(\\[a-zA-Z]+|\{{[^{{}}]*\}}|\b(?:{FUNCTION_NAMES}|and|or)\b)"
    r"|(?<![\w^+*/=$])(?:[^\W\d_]{3,}|(?i:i[fnst]|a[mnst]|[bhmw]e|[bm]y|[dgnst]o|o[fn]|u[ps])"
    r"|[MDR][rs]|I(?= [a-z]|['’])"
    r"|[Aa](?= [a-z]{2})(?! (?:or|and|is|if|because|since)\b))"
    r"(?:['’][a-z]+)?(?![\w^+*/=])|[\u3000-\u9fff：]+|: |\b[A-Z]-[a-z]{3,}"
)
_EDGES = re.compile(r"^(?:[\s,;:.)=]|and\b|or\b)+|(?:[\s,;:.!(]|\band|\bor|(?<=\d)-)+$")
_ASIDE = re.compile(
    rf"(?<=[a-z]{{3}}) \((?!or |{GUESSING})[^()]* [a-z]{{3,}}\)(?=\.?$)"
    r"|(?<! and) (?:because|since) [^,]*$"
)
# In `those who do not play is 5`, the denial is not about the 5.
_CLAUSE = re.compile(r"\b(?:who|that|which)\b.*(?= (?:is|are) [^a-z]*$)")
_DENIAL = re.compile(
    r"\b(?:not|never|cannot|than)\b|n['’]t\b|\b(?:negative|twice|at least|at most|up to|over|under"
    r"|above|below|but|except|rule out|(?:root|half|power) of)\s*$",
    re.IGNORECASE,
)
_OPERATION = re.compile(r"\b(?:times|plus|minus|(?:divided|multiplied) by)\s*$")
_JOINS_TWO = re.compile(r"\s*(?:to|root|out of|(?:hours?|minutes?|feet|foot)(?: and)?)\s*")
_SPOILS = re.compile(rf"\s*(?:{MULTIPLIERS}|is (?:not|wrong|incorrect))\b", re.IGNORECASE)
_HEDGE = re.compile(rf"\b(?:both|either|if\b.*\bif|{GUESSING})\b", re.IGNORECASE)


def stated_in(sentence: str, question: str, in_words: bool) -> list[str]:
    """What a sentence states, unless it denies that or offers something else as well."""
    if formulas(main := _ASIDE.sub("", sentence)):
        sentence = main
    spans = formulas(sentence)
    if in_words:
        stated = re.search(r".*(?:\b(?:is|are|was|be)|['’]s|:) (.+)", sentence)
        spans = [stated.span(1)] if stated else []
    if not spans:
        return []
    ends = [0, *(end for _, end in spans)]
    parts = [(sentence[ends[at] : a], sentence[a:b]) for at, (a, b) in enumerate(spans)]
    results = [at for at, part in enumerate(parts) if not _is_circumstance(*part, question)]
    at = results[-1] if results else len(parts) - 1
    before, formula = _CLAUSE.sub("", parts[at][0]), parts[at][1]
    after = sentence[spans[at][1] :]
    is_part = (
        any(_JOINS_TWO.fullmatch(gap) for gap, _ in parts[max(at, 1) : at + 2])
        or _OPERATION.search(before)
    ) and "=" not in formula
    is_hedged = re.search(r"\b[Oo]r\b", before + after) or (
        (in_words or len(spans) > 1) and _HEDGE.search(sentence)
    )
    is_denied = _DENIAL.search(before) or _SPOILS.match(after)
    return [] if is_part or is_hedged or is_denied else [formula]


def _is_circumstance(before: str, formula: str, question: str) -> bool:
    """Such as the 3 of `He earns $18 in 3 weeks`, or a number that the question gave."""
    if re.search(r"\b(?:is|are|be|equals|so)\W*$", before):
        return False
    bare = re.sub(r"\\[()]|[\\$ ]", "", formula)
    return bool(
        re.search(r"\b(?:in|after|for|from|during|per)(?: the| all)? $", before)
        or re.fullmatch("[a-z]", bare)
        or bare in re.findall(r"\d+(?:[.,]\d+)*%?", question)
    )


def words(text: str) -> Iterator[tuple[int, int]]:
    return (word.span() for word in _WORD.finditer(text) if not word[1])


def has_words(text: str) -> bool:
    return any(words(text))


def formulas(sentence: str) -> list[tuple[int, int]]:
    """Where each stretch of mathematics between a sentence's words starts and ends."""
    bounds = [0, *(at for word in words(sentence) for at in word), len(sentence)]
    found = []
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        piece = sentence[start:end]
        formula = _EDGES.sub("", re.sub(r"\.(?=\d)", "0", piece))  # Keeps the point of `.5`.
        if re.search(r"[^\W_]", formula):
            start += re.sub(r"\.(?=\d)", "0", piece).index(formula)
            found.append((start, start + len(formula)))
    return found
