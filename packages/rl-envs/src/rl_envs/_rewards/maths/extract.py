"""Find the one final answer in a response."""

# ruff: noqa: RUF001

import re
from collections.abc import Iterator

from rl_envs._rewards.maths.notation import FUNCTION_NAMES, LONGEST_ANSWER, MULTIPLIERS, normalized

_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\b\s*)|(?P<hashes>####+ *)|(?P<sentence>\banswer\s+is\b[:\s]*)"
    r"|\banswer\"? *:\s*|^[# ]{0,8}(?:final )?answer *\n\s*",
    re.IGNORECASE | re.MULTILINE,
)
_BOLD = re.compile(r"(?<![\w) ])\*\*|(?<= )\*\*(?! )|(?<! )\*\*(?![\w(-])|`")  # But not 2**3.
_BETWEEN_BOXES = re.compile(r"(?:[ $,;]|\\[()\[\] ,]|\\q?quad|\\text\{|\}|\band\b|\bor\b|\w ?=)*")
# A displayed formula, or else a line and any that carry it on with "or".
_DISPLAY = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|\\begin.*?\\end\{\w+\}|.*?(?=\n(?!or )|$)", re.S)
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+(?=[A-Z])(?!Or\b)")
_REASON = re.compile(r"[ ,(]+(?:because|since|which|as|so)\b| \((?=[a-z]{3,} )")
_ASIDE = re.compile(r"(?<=[a-z]{3}) \((?!or )[^()]* [a-z]{3,}\)(?=\.?$)")
_FILLER = re.compile(r"(?:(?:about|approximately|actually|indeed|therefore|option|choice) )*", re.I)
# The first group is what only looks like a word. `and` and `or` join the parts of one answer.
_WORD = re.compile(
    rf"(\\[a-zA-Z]+|\{{[^{{}}]*\}}|\b(?:{FUNCTION_NAMES}|and|or)\b)"
    r"|(?<![\w^+*/=$])(?:[^\W\d_]{3,}|(?i:i[fnst]|a[mnst]|[bhmw]e|[bm]y|[dgnst]o|o[fn]|u[ps]|I)"
    r"|[Aa](?= [a-z]{2})(?! (?:or|and|is|because|since)\b))"
    r"(?:['’][a-z]+)?(?![\w^+*/=])|[\u3000-\u9fff]+|: "
)
_EDGES = re.compile(r"^(?:[\s,;:.)=]|and\b|or\b)+|(?:[\s,;:.!(]|\band|\bor)+$")
_DENIAL = re.compile(
    r"\b(?:not|never|cannot|than)\b|n['’]t\b"
    r"|\b(?:negative|twice|at least|at most|root of|half of)\s*$"
)
_OPERATION = re.compile(r"\b(?:times|plus|minus|(?:divided|multiplied) by)\s*$")
_HEDGE = re.compile(r"\b(?:both|either|maybe|perhaps|possibly)\b", re.IGNORECASE)


def final_answer(text: str, question: str, *, in_words: bool) -> list[str]:
    """The answer as it is written, and then without any prose around it. Empty if there is none.

    `in_words` says that the label is a word, so that a word may be the answer.
    """
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    bold = re.findall(
        r"(?<!\S)\*\*([^*\n]+)\*\*", text[-LONGEST_ANSWER:].strip().rpartition("\n")[2]
    )
    text = _BOLD.sub("", text).strip()
    if (marked := _last_marked(text, in_words)) is not None:
        return marked
    tail = text[-LONGEST_ANSWER:]
    sentences = [one for line in tail.splitlines() for one in _SENTENCE_END.split(line)]
    for sentence in reversed(sentences[tail != text :]):  # The first may have been cut.
        if (in_words and sentence) or _formulas(sentence):
            is_echo = _has_words(sentence) and sentence.strip(" .") in question
            if sentence.rstrip().endswith("?") or (is_echo and " " in sentence.strip()):
                return []
            stated = _in_sentence(sentence, in_words)
            # In `She has **18** eggs after 3 days`, what is bold counts, and not what is last.
            has_bold = len(bold) == 1 and f" {bold[0]} " in sentence and not _has_words(bold[0])
            is_apart = has_bold and bool(stated) and bold[0] not in stated[0]
            return [text, *(bold if is_apart else stated)]
    return [text]


def answer_of_label(label: str) -> str:
    """A label may be a whole solution, which marks its answer as a response does."""
    label = label.rpartition("####")[2].strip()
    if marked := _last_marked(label, in_words=True):
        return marked[0]
    if label.count("$") > 1 and _has_words(label.partition("$")[0]):
        return label.split("$$" if label.count("$$") > 1 else "$")[-2]
    return label


def _last_marked(text: str, in_words: bool) -> list[str] | None:
    """What the last mark gives as the answer. `None` if nothing is marked."""
    last = None  # The last mark, unless a box has followed it.
    boxes: list[str] = []
    end = 0
    for mark in _MARK.finditer(text):
        if mark.start() < end:
            continue
        if mark["box"]:
            gap = text[end : mark.start()]
            content, end = _box(text, mark.end())
            if content is None:
                return []
            if content:
                # Boxes side by side are one answer: two roots, or else two guesses.
                is_next = last is None and len(gap) < 40 and _BETWEEN_BOXES.fullmatch(gap)
                boxes = [*boxes[-20:], content] if is_next else [content]
                last = None
        elif _marks_an_answer(mark, in_words):
            last = mark
    if last is None:
        return [", ".join(dict.fromkeys(boxes))] if boxes else None
    rest = text[last.end() :][: LONGEST_ANSWER + 1]
    line = _DISPLAY.findall(rest)[0]
    line = line.strip().removesuffix("}") if '"' in last[0] else line  # It is a key in JSON.
    if not (choice := re.match(r"[A-J]\. ", line)):
        line = _SENTENCE_END.split(line)[0]
    line = _REASON.split(_FILLER.sub("", line, count=1))[0].strip()
    line = line.removesuffix("!") if last["sentence"] else line
    formulas = _formulas(line)
    # Prose may surround one formula. After a mark, `3 rather 4` is not reduced to its last.
    has_several = len(formulas) > 1 and not line[: formulas[0][0]].strip()
    plain, unit = normalized(line)
    has_prose = _has_words(plain if unit else line)
    is_whole = choice or has_several or not has_prose or len(line) > LONGEST_ANSWER
    return [line] if is_whole else [line, *_in_sentence(line, in_words)]


def _box(text: str, start: int) -> tuple[str | None, int]:
    """A box's content, or `None` if it never closes, and where it ends."""
    if bare := re.compile(r"[^\s{$]+").match(text, start):  # As in `\boxed 2`.
        return bare[0], bare.end()
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth <= 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return None, len(text)


def _marks_an_answer(mark: re.Match[str], in_words: bool) -> bool:
    """`The answer is 4` and `#### 4` do. `The answer is right` and a Markdown heading do not."""
    if not (mark["sentence"] or mark["hashes"]):
        return True
    line, newline, _ = mark.string[mark.end() : mark.end() + 100].partition("\n")
    line = re.sub("^not ", "", _FILLER.sub("", line, count=1))
    if in_words:
        return not (newline if mark["hashes"] else re.match("right|correct", line))
    is_heading = mark["hashes"] and re.match(r"\d+[.)] +[A-Za-z]|$", line)
    return not is_heading and next(_words(line), (1,))[0] > 0


def _words(text: str) -> Iterator[tuple[int, int]]:
    return (word.span() for word in _WORD.finditer(text) if not word[1])


def _has_words(text: str) -> bool:
    return any(_words(text))


def _formulas(sentence: str) -> list[tuple[int, int]]:
    """Where each stretch of mathematics between a sentence's words starts and ends."""
    bounds = [0, *(at for word in _words(sentence) for at in word), len(sentence)]
    found = []
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        piece = sentence[start:end]
        formula = _EDGES.sub("", re.sub(r"\.(?=\d)", "0", piece))  # Keeps the point of `.5`.
        if re.search(r"[^\W_]", formula):
            start += re.sub(r"\.(?=\d)", "0", piece).index(formula)
            found.append((start, start + len(formula)))
    return found


def _in_sentence(sentence: str, in_words: bool) -> list[str]:
    """What a sentence ends by stating, unless it denies that or offers something else as well."""
    sentence = _ASIDE.sub("", sentence)
    formulas = _formulas(sentence)
    if in_words:
        stated = re.search(r".*(?:\b(?:is|are|was|be)|['’]s|:) (.+)", sentence)
        formulas = [stated.span(1)] if stated else []
    if not formulas:
        return []
    start, end = formulas[-1]
    before = sentence[formulas[-2][1] if len(formulas) > 1 else 0 : start]
    formula, after = sentence[start:end], sentence[end:]
    is_part = re.match(rf"\s*(?:{MULTIPLIERS})\b", after) or (
        _OPERATION.search(before) and "=" not in formula
    )
    is_hedged = re.search(r"\b[Oo]r\b", before + after) or (
        len(formulas) > 1 and _HEDGE.search(sentence)
    )
    return [] if is_part or is_hedged or _DENIAL.search(before) else [formula]
