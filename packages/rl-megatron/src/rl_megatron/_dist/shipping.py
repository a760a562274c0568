"""The user's own code, carried to ranks whose hosts do not have it."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_megatron._config import TrainerConfig
from rl_megatron._config.paths import ConfigT, with_paths
from rl_megatron._config.section import names_code
from rl_megatron._files import scratch, writing
from rl_megatron._files.code import imported_beside


@dataclass(frozen=True)
class Shipment:
    """The Python files that some settings name, and the modules that those import beside them.

    Attributes:
        programs: Each file as the settings name it, and where that leads, links followed.
        modes: Each file's permissions. One that holds a key must stay private in a shared folder.
    """

    programs: Mapping[str, Path] = field(default_factory=dict)
    files: Mapping[Path, bytes] = field(default_factory=dict)
    modes: Mapping[Path, int] = field(default_factory=dict)

    @classmethod
    def of(cls, config: TrainerConfig) -> "Shipment":
        programs: dict[str, Path] = {}

        def note(name: Any) -> Any:
            if (file := _file_of(name)).endswith(".py") and os.path.isfile(file):
                programs[file] = Path(file).resolve()
            return name

        with_paths(config, note)
        paths = [*programs.values(), *imported_beside(list(programs.values()))]
        modes = {path: path.stat().st_mode & 0o777 for path in paths}
        return cls(programs, {path: path.read_bytes() for path in paths}, modes)

    def is_here(self) -> bool:
        """Then the files are best used in place, where they find any data that lies beside them."""
        named = {Path(name): self.files[path] for name, path in self.programs.items()}
        with suppress(OSError):
            return all(path.read_bytes() == x for path, x in {**self.files, **named}.items())
        return False

    def write(self, folder: Path) -> None:
        for path, content in self.files.items():
            copy = self._place(folder)(path)
            with writing(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                # In one step, as the ranks of another run may be reading the same copy.
                staging = scratch(copy, str(os.getpid()))
                staging.touch(self.modes[path] | 0o600)
                staging.write_bytes(content)
                staging.replace(copy)

    def applied(self, config: ConfigT, folder: Path) -> ConfigT:
        """The settings with the copies in `folder` in place of the files."""
        place = self._place(folder)

        def moved(name: Any) -> Any:
            if (file := _file_of(name)) not in self.programs:
                return name
            return type(name)(f"{place(self.programs[file])}{str(name).removeprefix(file)}")

        return with_paths(config, moved)

    def _place(self, folder: Path) -> Callable[[Path], Path]:
        """Named by content, so an edit never changes the code that earlier steps were made with."""
        root = os.path.commonpath([path.parent for path in self.files])
        listing = sorted((str(path.relative_to(root)), x) for path, x in self.files.items())
        name = hashlib.sha256(repr(listing).encode()).hexdigest()[:12]
        return lambda path: folder / name / path.relative_to(root)


def _file_of(name: object) -> str:
    """`file.py` itself, or the first part of `file.py:name`."""
    return str(name).rpartition(":")[0] if names_code(str(name)) else str(name)
