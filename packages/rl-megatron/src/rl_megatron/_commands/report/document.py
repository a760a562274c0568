"""The HTML file: the files of `page/`, the chart library and the data, all in one."""

import base64
import hashlib
import html
import os
import string
from importlib import resources
from pathlib import Path

from rl_envs.support import escaped
from rl_megatron._commands.report.packing import Pack
from rl_megatron._errors import InputError

# They share one scope, in this order.
_SCRIPTS = ("common.js", "curves.js", "conversation.js", "episodes.js", "held_out.js", "main.js")
_MARK = b'<meta name="generator" content="rl-megatron report">'
_MARK_WITHIN_BYTES = 256


class Document:
    """A page that is being filled with data."""

    def __init__(self, title: str) -> None:
        try:
            from plotly.offline import get_plotlyjs
        except ImportError as error:
            raise InputError(
                f"a report needs plotly ({error}); install rl-megatron's `report` extra, "
                "or run `pip install plotly`"
            ) from None
        self._title = title
        self._library = get_plotlyjs()
        self._data: list[str] = []

    def add(self, name: str, pack: Pack, note: str = "") -> None:
        """The page's scripts find it by `name`. `note` says how its records were chosen."""
        attributes = f'hidden id="data-{name}" data-note="{html.escape(note)}"'
        # A browser reads plain text faster than the body of a script.
        self._data.append(f"<div {attributes}>{pack.as_base64()}</div>")

    def room_below(self, page_bytes: int) -> int:
        """How much more compressed data fits. Base64 takes four bytes for three."""
        return (page_bytes - len(self.html().encode())) * 3 // 4

    def html(self) -> str:
        script = "\n".join(map(_page_file, _SCRIPTS))
        return string.Template(_page_file("page.html")).substitute(
            title=html.escape(self._title),
            script_hashes=f"{_hash(self._library)} {_hash(script)}",
            style=_page_file("page.css"),
            data="\n".join(self._data),
            library=self._library,
            script=script,
        )


def check_replaceable(out: Path) -> None:
    """Refuse a name that anything but an earlier report has."""
    name = escaped(str(out))
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {name}: the report's name must end in .html")
    if os.path.lexists(out) and not _is_report(out):
        raise InputError(
            f"--out {name} exists, and is not a report of rl-megatron's. Move it, or choose "
            "another name"
        )


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return _MARK in file.read(_MARK_WITHIN_BYTES)
    except OSError:
        return False


def _page_file(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """How a content security policy names a script that may run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
