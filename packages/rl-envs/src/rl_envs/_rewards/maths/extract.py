"""Find the one final answer in a response."""

import re

from rl_envs._rewards.maths.notation import FUNCTION_NAMES, LONGEST_ANSWER, normalized
from rl_envs._rewards.maths.prose import (
    GUESSING,
    SENTENCE_END,
    formulas,
    has_words,
    stated_in,
    words,
)

# These two scan the whole response, so each first asks whether a match could start here at all.
_MARK = re.compile(
    r"(?=[\\#a]|^)"
    r"(?:(?P<box>\\(?:boxed|fbox)\b\s*)|(?P<hashes>####+ *)|(?P<sentence>\banswer\s+is\b[:\s]*)"
    r"|(?<![a-z])answer\"? *:\s*|^[# ]{0,8}(?:final )?answer *(?:\n\s*|- ))",
    re.IGNORECASE | re.MULTILINE,
)
# Bold (but not 2**3), code, GSM8K's notes for a calculator, emoji, and the aligning of equations.
_DECORATION = re.compile(
    r"(?=[*_`<\\&\u2705-\U0001faff])"
    r"(?:(?<![\w) ])\*\*|(?<= )\*\*(?! )|(?<! )\*\*(?![\w(-])|__|`|<<[^<>]*>>"
    r"|[\u2705\u2713\u2714\u2728\u2b50\ufe0f\U0001f300-\U0001faff]"
    r"|\\(?:begin|end)\{(?:align|equation)[a-z*]*\}|&(?= ?=))"
)
_BETWEEN_BOXES = re.compile(
    rf"(?:[\s$,;/]|\\[()\[\] ,]|\\q?quad|\\text\{{|\}}|\b(?:and|or|{GUESSING})\b|\w ?=)*"
)
# A second guess just after an answer. With a unit or a decimal point, it may be the same answer.
_ALTERNATIVE = re.compile(
    rf"(?:(?:[\s$,.(]|\\[)\]])*(?:(?i:or|{GUESSING}),? )+[$(]?|\n(?:- )?(?=\d+$))"
    r"(-?\d+|[A-J])[$)]?\.?$",
    re.MULTILINE,
)
# A displayed formula, lettered options, or else a line and any that carry it on with "or".
_DISPLAY = re.compile(
    r"\$\$.*?\$\$|\\\[.*?\\\]|\\begin.*?\\end\{\w+\}|(?:\(?[A-J][).][^\n]*(?:\n|$)){2,}"
    r"|.*?(?=\n(?!or )|$)",
    re.DOTALL,
)
_OPTION = re.compile(r"\(?[A-J](?:[).].*)?|-?[\d.]+")
_REASON = re.compile(
    r"(?:[ ,(]+(?:because|since|which|as|so)\b|, (?:it|there)\b|(?<=[a-z]{3}) \((?=\d+ [a-z]{3})"
    rf"| \((?!(?:{FUNCTION_NAMES}) )(?=[a-z]{{3,}} ))(?!.*(?:{GUESSING}))"
)
_FILLER = re.compile(r"(?:(?:about|approximately|actually|indeed|therefore|option|choice) )*", re.I)
_ONLY_MENTIONED = re.compile(
    r"\b(?:if|whether|suppose|check|verify|confirm|find) (?:the|my|our|this) (?:final )?$", re.I
)
_TAKEN_BACK = re.compile(r"(?:[.!?] |\n)(?:Wait|Actually|No|Correction)[,:!]")
_CONCLUDES = re.compile(r"(?:\. |\n)(?:(So|Thus|Therefore|Hence)\b|[# ]*(?:Expla|Reason|Check))")
_GOES_ON = re.compile(r"(?:Next|Now|Then),? (?:we|I|let)|:$")


def final_answer(text: str, question: str, *, in_words: bool) -> list[str]:
    """The answer as it is written, and then without any prose around it. Empty if there is none.

    `in_words` says that the label is a word, so that a word may be the answer.
    """
    if "<answer>" in text:
        text = re.sub(r"</answer>\s*(?:or\s*)?<answer>", ", ", text)
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    bold = re.findall(
        r"(?<!\S)\*\*([^*\n]+)\*\*", text[-LONGEST_ANSWER:].strip().rpartition("\n")[2]
    )
    text = _DECORATION.sub("", text).strip()
    marked = _last_marked(text, question, in_words)
    return _unmarked(text, question, in_words, bold) if marked is None else marked


def answer_of_label(label: str) -> str:
    """A label may be a whole solution, which marks its answer as a response does."""
    label = label.rpartition("####")[2].strip()
    if marked := _last_marked(label, "", in_words=True):
        return marked[0]
    if label.count("$") > 1 and has_words(label.partition("$")[0]):
        return label.split("$$" if label.count("$$") > 1 else "$")[-2]
    return label


def _unmarked(text: str, question: str, in_words: bool, bold: list[str]) -> list[str]:
    """What the last sentence with a formula states."""
    tail = text[-LONGEST_ANSWER:]
    lines = tail.splitlines()
    if len(lines) > 1 and all(_OPTION.fullmatch(line.strip()) for line in lines[-2:]):
        return [", ".join(lines[-2:])]
    sentences = [one.strip() for line in lines for one in SENTENCE_END.split(line)]
    for sentence in reversed(sentences[tail != text :]):  # The first may have been cut.
        if _GOES_ON.search(sentence) and (sentence[-1] == ":" or not formulas(sentence)):
            return []
        if (in_words and sentence) or formulas(sentence):
            is_echo = has_words(sentence) and sentence.strip(" .") in question
            if sentence.endswith("?") or (is_echo and " " in sentence):
                return []
            stated = stated_in(sentence, question, in_words)
            # In `She has **18** eggs and he has 2`, what is bold counts.
            has_bold = len(bold) == 1 and f" {bold[0]} " in sentence and not has_words(bold[0])
            is_apart = has_bold and bool(stated) and bold[0] not in stated[0]
            return [text, *(bold if is_apart else stated)]
    return [text]


def _last_marked(text: str, question: str, in_words: bool) -> list[str] | None:
    """What the last mark gives as the answer. `None` if no mark gives it."""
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
                boxes = [""] if re.search(r"\bis not (?:\$|\\\()?$", gap[-12:]) else boxes
                last = None
        elif _marks_an_answer(mark, in_words):
            last = mark
    if last is not None:
        return _after_mark(last, question, in_words)
    if not boxes:
        return None
    answer = ", ".join(dict.fromkeys(boxes)) + _second_guess(text[end:])
    if not answer.startswith(r"\text{"):
        return [answer]
    sentence = " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", answer).split())
    return [answer, *_in_prose(sentence, question, in_words)]


def _after_mark(mark: re.Match[str], question: str, in_words: bool) -> list[str] | None:
    if re.search(r"\b[Oo]r (?:the )?$", _before(mark)):
        return []
    rest = mark.string[mark.end() :]
    if "\n" in mark[0]:
        rest = re.sub("^[->] ", "", rest)  # Markdown's bullet or quotation
    line = _DISPLAY.findall(rest[: LONGEST_ANSWER + 1])[0]
    if '"' in mark[0]:  # It is a key in JSON.
        line = re.split(r', ?"\w+":|\}\s*$', line)[0]
    is_step = re.match(r"1\. [A-Z]", line)
    if not (is_choice := re.match(r"[A-J]\. ", line)):
        line = SENTENCE_END.split(line)[0]
    later = rest[len(line) :]
    if is_step or _TAKEN_BACK.search(line[-1:] + later):
        return _unmarked(later.strip(), question, in_words, [])
    # `Answer:` may open a whole solution, which then ends as an unmarked one does.
    starts_with_word = next(words(line), (1,))[0] == 0 and not in_words
    concludes = (turn := _CONCLUDES.search(line[-1:] + later)) and turn[1]
    if starts_with_word and (concludes or not formulas(line)):
        return _unmarked(rest, question, in_words, [])
    line = _REASON.split(_FILLER.sub("", line, count=1))[0].strip()
    line = line.removesuffix("!") if mark["sentence"] else line
    if guess := _second_guess(later):
        return [line.removesuffix(".") + guess]
    return [line] if is_choice else [line, *_in_prose(line, question, in_words)]


def _in_prose(line: str, question: str, in_words: bool) -> list[str]:
    """Prose may surround one formula. After a mark, `3 rather 4` is not reduced to its last."""
    if len(line) > LONGEST_ANSWER:
        return []
    spans = formulas(line)
    has_several = len(spans) > 1 and not line[: spans[0][0]].strip()
    plain, unit = normalized(line)
    if has_several or not has_words(plain if unit else line):
        return []
    return stated_in(line, question, in_words)


def _second_guess(later: str) -> str:
    guess = _ALTERNATIVE.match(later[:60])
    return f", {guess[1]}" if guess else ""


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


def _before(mark: re.Match[str]) -> str:
    return mark.string[max(0, mark.start() - 30) : mark.start()]


def _marks_an_answer(mark: re.Match[str], in_words: bool) -> bool:
    """`The answer is 4` and `#### 4` do. `The answer is right` and a Markdown heading do not."""
    if _ONLY_MENTIONED.search(_before(mark)):
        return False
    if not (mark["sentence"] or mark["hashes"]):
        return True
    line, newline, _ = mark.string[mark.end() : mark.end() + 100].partition("\n")
    line = re.sub("^not ", "", _FILLER.sub("", line, count=1))
    if in_words:
        return not (newline if mark["hashes"] else re.match("right|correct", line))
    is_heading = mark["hashes"] and re.match(r"\d+[.)] +[A-Za-z]|$", line)
    return not is_heading and next(words(line), (1,))[0] > 0
