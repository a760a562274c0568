"""The user's own code, named in the settings as `file.py:name`."""

import hashlib
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from rl_megatron._errors import InputError, listed, suggestion

_PACKAGE = Path(__file__).parents[1]


def load_named(name: str, what: str, kind: Any, base: Path = Path()) -> Any:
    """Run the file and return the named instance of `kind`. `what` says what it is for."""
    file, _, attribute = name.rpartition(":")
    path = base / Path(file).expanduser()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read the {what}'s file: {error.strerror}") from None
    path = path.resolve()
    # A name of its own, so that a file called math.py does not replace that module.
    module = types.ModuleType(f"_{what}_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise InputError(f"{path}: loading the {what} raised {described(error)}") from error
    found = {key: value for key, value in vars(module).items() if isinstance(value, kind)}
    if attribute not in found:
        noun = "function" if what == "reward" else what
        raise InputError(
            f"{path}: there is no {noun} {attribute!r}{suggestion(attribute, found)}; "
            f"the file has {listed(found)}"
        )
    return found[attribute]


def described(error: BaseException) -> str:
    """The exception and the user's line that it came from, since no traceback is printed."""
    every = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in every if not Path(frame.filename).is_relative_to(_PACKAGE)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"
