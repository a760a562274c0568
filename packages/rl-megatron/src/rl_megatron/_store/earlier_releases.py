"""Runs that were stored before folders had a ledger, or checkpoints their own settings.

A run that was copied without its hidden files, as by `cp -r run/* other`, has no ledger either.
"""

from contextlib import suppress
from pathlib import Path

from rl_megatron._config.files import dump_stored, stored_settings
from rl_megatron._errors import InputError
from rl_megatron._files import ledger, replace_text
from rl_megatron._store.log_files import LOGS
from rl_megatron._store.manifest import MANIFEST, SETTINGS, saved_steps
from rl_megatron._store.starts import STARTS, read_starts

# Only a run spells out every default, so these tell its file from one that was written by hand.
_SPELT_OUT = {"version", "exact_chunk", "layout.distributed_optimizer", "optimizer.eps"}
_WEIGHTS = {
    "model": ("model.safetensors", "model-?????-of-?????.safetensors", "*.index.json"),
    "adapter": ("adapter_model.safetensors",),
}
_SIDE_FILES = ("*config.json", "tokenizer*", "*.jinja", "*tokens*.json", "vocab.*", "merges.txt")


def adopt(folder: Path) -> None:
    """If the folder holds such a run, list the files that it must have written."""
    settings = stored_settings(folder / SETTINGS)
    if "run" in ledger.read_ledger(folder) or not settings.keys() >= _SPELT_OUT:
        return
    names = [SETTINGS, *(name for name in LOGS if _is_log(folder / name))]
    with suppress(InputError):
        names += [STARTS] if read_starts(folder) else []
    checkpoints = saved_steps(folder / "checkpoints").values()
    if checkpoints or "metrics.jsonl" in names:
        patterns = ["dashboards.json", "server-weights", "tensorboard/events.out.tfevents.*"]
        patterns += ["rollouts/step-??????.jsonl"] if settings.get("save_rollouts") else []
        names += [str(path.relative_to(folder)) for x in patterns for path in folder.glob(x)]
        manifests = (path for checkpoint in checkpoints for path in checkpoint.glob(MANIFEST))
        last_save = max((path.stat().st_mtime for path in manifests), default=0.0)
        _adopt_model(folder / "hf", "model", last_save)
        _adopt_model(folder / "adapter", "adapter", last_save)
    for checkpoint in checkpoints:
        # The run's own file is about to be replaced, even by a start that then fails.
        if not (checkpoint / SETTINGS).exists():
            replace_text(checkpoint / SETTINGS, dump_stored(folder / SETTINGS))
    ledger.claim(folder, "run", dict.fromkeys(names))


def _is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'{"step": '.startswith(file.read(9))


def _adopt_model(folder: Path, kind: ledger.Kind, last_save: float) -> None:
    paths = [path for pattern in _WEIGHTS[kind] for path in folder.glob(pattern)]
    # A save wrote the checkpoint last, so a newer file is the user's edit.
    side_files = (path for pattern in _SIDE_FILES for path in folder.glob(pattern))
    paths += [path for path in side_files if path.is_file() and path.stat().st_mtime <= last_save]
    if paths and kind not in ledger.read_ledger(folder):
        ledger.claim(folder, kind, {path.name: ledger.fingerprint(path) for path in paths})
