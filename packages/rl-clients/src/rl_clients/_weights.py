"""Weights on their way to the servers: folders, and buckets of tensors."""

import asyncio
import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

Bucket: TypeAlias = "Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"


def checked_folder(folder: str | os.PathLike[str]) -> Path:
    """Check that a folder holds a whole set of weights, before any server is told of it."""
    # A folder without weights kills vLLM, and a missing one is looked for on the hub.
    path = Path(folder).absolute()
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder")
    files = {file.name for file in path.glob("*.safetensors") if file.stat().st_size}
    if not files:
        raise FileNotFoundError(f"{path} holds no weights in a .safetensors file")
    index = path / "model.safetensors.index.json"
    if index.exists():
        try:
            missing = set(json.loads(index.read_bytes())["weight_map"].values()) - files
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{index} is not an index of weights: {error!r}") from None
        if missing:
            raise FileNotFoundError(f"{path} lacks {min(map(str, missing))}, which its index names")
    return path


def checked_buckets(buckets: Iterator[Bucket]) -> "Iterator[dict[str, Tensor]]":
    """Yield the buckets that are not empty, holding on to none but the current one."""
    import torch

    seen: set[str] = set()
    for bucket in buckets:
        tensors = {}
        for entry in bucket.items() if isinstance(bucket, Mapping) else bucket:
            match entry:
                case (str(name), torch.Tensor() as tensor) if name not in seen:
                    seen.add(name)
                    tensors[name] = tensor.detach().contiguous()
                    del tensor
                case (str(name), torch.Tensor()):
                    raise ValueError(f"the buckets hold {name!r} twice")
                case _:
                    raise TypeError("a bucket must be a dict of tensors, or (name, tensor) pairs")
            del entry
        del bucket
        if tensors:
            yield tensors
            tensors.clear()
    if not seen:
        raise ValueError("the buckets hold no tensor")


def checked_adapter(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).absolute()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if not (path / name).is_file():  # A server would look for it on the hub.
            raise FileNotFoundError(f"{path} is not a PEFT adapter's folder: it lacks {name}")
    return path


def write_weights(
    buckets: Iterable[Bucket], folder: str | os.PathLike[str], *, version: int
) -> Path:
    """Write the buckets into a new folder inside `folder`, for `load_weights`, and return that.

    Unlike `send_weights` it needs no server to be awake, and removing the folder is left to you.
    """
    with _new_folder(folder, version) as new:
        for number, bucket in enumerate(checked_buckets(iter(buckets))):
            _write(bucket, new, number)
    return new


async def write_buckets(
    buckets: "Iterable[dict[str, Tensor]]", parent: str | os.PathLike[str], version: int
) -> Path:
    """As `write_weights`, while the event loop goes on."""
    with _new_folder(parent, version) as new:
        for number, bucket in enumerate(buckets):
            await asyncio.to_thread(_write, bucket, new, number)
    return new


@contextlib.contextmanager
def _new_folder(parent: str | os.PathLike[str], version: int) -> Iterator[Path]:
    """One whose name no file system has cached. It is removed if it cannot be filled."""
    folder = Path(parent).absolute() / f"version-{version}-{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True)
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write(bucket: "dict[str, Tensor]", folder: Path, number: int) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    file = folder / f"model-{number:05}.safetensors"
    tensors = {}
    storages = set()
    for name, tensor in bucket.items():
        # safetensors refuses tensors that share memory, as tied ones do.
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.to("cpu", copy=storage in storages)
        storages.add(storage)
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"could not write {file}: {error}") from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # The servers may run as another user.
