"""Checkpoints that load at any layout. Nothing in one is pickled."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from rl_megatron._config import TrainerConfig
from rl_megatron._config.files import changed_settings, dump_config
from rl_megatron._dist.agree import from_all, together
from rl_megatron._dist.folders import Files, Listing, write_folder
from rl_megatron._dist.notices import warn_once
from rl_megatron._dist.shared_folder import check_shared
from rl_megatron._errors import InputError
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._model.exact import ARITHMETIC_VERSION
from rl_megatron._store.ahead import AHEAD
from rl_megatron._store.dependencies import checksums, compare, other_arithmetic, record
from rl_megatron._store.manifest import (
    SETTINGS,
    Dependencies,
    Manifest,
    damaged,
    read_manifest,
    write_manifest,
)
from rl_megatron._store.shards import SHARD_PREFIX, ShardReader, open_shards, shard_files
from rl_megatron._store.state import load_state, state_chunks

Networks = Mapping[str, TrainedNetwork]


def save(folder: Path, networks: Networks, step: int, **facts: Any) -> None:
    """A `Trainer`'s checkpoint, which is written when this returns."""
    check_shared(folder.parent)
    policy = networks["policy"]
    with suppress(InputError):  # an input that has been removed must not cost the checkpoint
        facts["depends_on"] = record(policy, {})
    prepare(folder, networks, {}, policy.config, copy=False, step=step, **facts)()


def load(folder: Path, networks: Networks) -> Manifest:
    """Fill a `Trainer`'s networks and optimizers."""
    manifest, changes = restore(folder, networks, record(networks["policy"], {}))
    settings = changed_settings(folder / SETTINGS, networks["policy"].config) or []
    changes += [change for change in settings if not change.startswith("layout.")]
    changes += filter(None, [other_arithmetic(manifest.arithmetic)])
    if changes:
        warn_once(f"Changed since {folder} was saved: {'; '.join(changes)}")
    if AHEAD in manifest.files:
        warn_once("%s also holds episodes drawn ahead, which only `train` goes on with", folder)
    return manifest


def prepare(
    folder: Path,
    networks: Networks,
    others: Files,
    settings: TrainerConfig,
    *,
    copy: bool,
    **facts: Any,
) -> Callable[..., None]:
    """Returns `write_folder` for the checkpoint, which all ranks then call.

    With `copy` they may have trained on by then. `others` are further files of this rank's, and
    `facts` go into the manifest.
    """
    files = {**shard_files(state_chunks(networks, copy), dist.get_rank()), **others}
    if dist.get_rank() == 0:
        files[SETTINGS] = lambda path: path.write_text(dump_config(settings), encoding="utf-8")
    facts["optimizer_steps"] = {name: net.optimizer.steps for name, net in networks.items()}
    facts["arithmetic"] = ARITHMETIC_VERSION
    facts["shapes"] = networks["policy"].spec.shapes()

    def seal(staging: Path, listing: Listing) -> None:
        sizes, sums = ({name: entry[at] for name, entry in listing.items()} for at in (0, 1))
        write_manifest(staging, Manifest(files=sizes, checksums=sums, **facts))

    return functools.partial(write_folder, folder, "checkpoint", files, seal=seal)


def restore(folder: Path, networks: Networks, present: Dependencies) -> tuple[Manifest, list[str]]:
    """Fill the networks, once every file has its checksum. Also names the inputs that changed."""
    policy = networks["policy"]
    manifest = together(lambda: read_manifest(folder, policy.spec.shapes(), "critic" in networks))
    changes = compare(folder, manifest.depends_on, present, policy.config)
    known = [folder / name for name in manifest.files if name in manifest.checksums]
    for path, found in checksums(known).items():
        if found != manifest.checksums[path.name]:
            raise damaged(folder, path.name, "its checksum differs")

    def read() -> None:
        with _stored_state(folder, manifest.files) as stored:
            load_state(stored, networks)

    together(read)
    for name, network in networks.items():
        network.optimizer.steps = manifest.optimizer_steps[name]
    return manifest, changes


def first_other_tensor(folder: Path, networks: Networks) -> str | None:
    """The first weight or moment whose bits are not the checkpoint's. All ranks call it."""
    policy = networks["policy"]
    manifest = together(lambda: read_manifest(folder, policy.spec.shapes(), "critic" in networks))
    # Gathering a chunk is collective, so it is over before a damaged file can raise.
    chunks = list(state_chunks(networks, copy=False))

    def differing() -> Iterator[str]:
        with _stored_state(folder, manifest.files) as stored:
            for key, chunk in chunks:
                sides = zip(chunk.offsets, chunk.values.shape, strict=True)
                saved = stored.read(key, [slice(start, start + size) for start, size in sides])
                if not torch.equal(saved.view(torch.int32), chunk.values.cpu().view(torch.int32)):
                    yield key

    keys = [key for some in from_all(together(lambda: list(differing()))) for key in some]
    return min(keys, key=lambda key: (".master." not in key, key), default=None)


@contextmanager
def _stored_state(folder: Path, files: Iterable[str]) -> Iterator[ShardReader]:
    try:
        with open_shards(
            folder / name for name in files if name.startswith(SHARD_PREFIX)
        ) as stored:
            yield stored
    except (OSError, LookupError, SafetensorError, TypeError, ValueError) as error:
        raise damaged(folder, "", str(error)) from None
