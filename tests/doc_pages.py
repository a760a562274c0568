"""The manual's pages, cut into code blocks, shell commands and links."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt
from workspace import ROOT

PAGES = sorted(
    page
    for folder in (ROOT, *ROOT.glob("packages/*"))
    for page in (*folder.glob("README.md"), *folder.glob("docs/*.md"))
)
TUTORIAL = ROOT / "docs/tutorial.md"


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inline(kind):
    for page in PAGES:
        for token in _tokens(page):
            for child in token.children or ():
                if child.type == kind:
                    yield page, token.map[0] + 1, child


def blocks(language):
    return [
        Snippet(page, token.map[0] + 1, token.content)
        for page in PAGES
        for token in _tokens(page)
        if token.type == "fence" and token.info.strip() == language
    ]


def inline_code():
    return [Snippet(page, line, child.content) for page, line, child in _inline("code_inline")]


def links():
    return [
        Snippet(page, line, child.attrs[attribute])
        for kind, attribute in (("link_open", "href"), ("image", "src"))
        for page, line, child in _inline(kind)
    ]


def anchors(page):
    """Its headings, as GitHub spells them in a link."""
    tokens = _tokens(page)
    titles = [tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def shell_blocks():
    """Of a `console` block, only what is typed at the prompt."""
    typed = [
        Snippet(block.page, block.line, "\n".join(re.findall(r"^\$ (.*)", text, re.MULTILINE)))
        for block in blocks("console")
        for text in [block.text.replace("\\\n", " ")]
    ]
    return blocks("sh") + blocks("bash") + typed


def commands(script):
    """The words of each simple command. A variable stands for 1, which any flag can take."""
    script = re.sub(r"\$\{\w+\}|\$\w+", "1", script.replace("\\\n", " "))
    for line in script.splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if word.strip("();<>|&"):
                words.append(word)
            elif words:
                yield words
                words = []
