"""Checkpoints that load at any layout, through `torch.distributed.checkpoint`.

Tensors are stored as safetensors, never pickled, under `<network>.<state>.<Hugging Face name>`
and in Hugging Face's arrangement, so nothing in the files depends on the layout but their cuts.
"""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rl_megatron._dist.agree import from_all, merge_disjoint, on_first_rank, together
from rl_megatron._dist.notices import warn_once
from rl_megatron._dist.quiet import without_notices
from rl_megatron._dist.ranks import Ranks
from rl_megatron._dist.shared_folder import check_shared
from rl_megatron._errors import InputError, RunError
from rl_megatron._files import replace_folder, start_folder, writing
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._learner.optimizer import STATE, Shard
from rl_megatron._model.hf_files import whole_tensors
from rl_megatron._model.weights import Piece
from rl_megatron._run.ahead import AHEAD, Drawn, read_ahead, write_ahead
from rl_megatron._run.manifest import MANIFEST, Manifest, checksum, read_manifest

_FILE_BYTES = 256 << 20  # torch builds each file in memory


@dataclass(frozen=True)
class _Box:
    piece: Piece
    values: Tensor

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        offsets = torch.Size([side.start for side in self.piece.box])
        return dcp.ChunkStorageMetadata(offsets, torch.Size(self.piece.shape))


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, boxes: Mapping[str, _Box]) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = boxes

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, box in self._boxes.items():
            size = torch.Size(box.piece.whole_shape)
            data = planner.TensorWriteData(box.chunk, TensorProperties(torch.float32), size)
            index = MetadataIndex(key, box.chunk.offsets)
            items.append(dcp.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._boxes[write_item.index.fqn].values.contiguous()


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, boxes: Mapping[str, _Box]) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = boxes

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self.metadata and self.metadata.state_dict_metadata
        items = []
        for key, box in self._boxes.items():
            found = create_read_items_for_chunk_list(key, stored[key], [box.chunk])
            if sum(math.prod(item.lengths) for item in found) != box.values.numel():
                raise ValueError(f"a part of {key} is missing")  # torch would leave it unset
            items += found
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._boxes[index.fqn].values


def save(
    folder: Path,
    networks: Mapping[str, TrainedNetwork],
    step: int,
    prompts_drawn: int = 0,
    ahead: Sequence[Drawn] = (),
) -> None:
    ranks = networks["policy"].ranks
    check_shared(folder.parent)
    staging = on_first_rank(lambda: start_folder(folder, "checkpoint"))

    def list_files() -> dict[str, int]:
        with writing(folder):
            if ahead:
                write_ahead(staging, ahead)
            return {path.name: path.stat().st_size for path in sorted(staging.iterdir())}

    def finish(sizes: dict[str, int], checksums: dict[str, int]) -> None:
        manifest = Manifest(
            step=step,
            prompts_drawn=prompts_drawn,
            optimizer_steps={name: net.optimizer.steps for name, net in networks.items()},
            shapes=networks["policy"].spec.shapes(),
            files=sizes,
            checksums=checksums,
        )
        with writing(folder):
            (staging / MANIFEST).write_text(manifest.model_dump_json())
        replace_folder(staging, folder, "checkpoint")

    boxes, files, written = dict(_boxes_to_save(networks, ranks)), {}, 0
    for key, box in boxes.items():
        files[key] = 1 + written // _FILE_BYTES
        written += box.values.nbytes
    # torch applies rank 0's table to all ranks.
    files = {key: number for table in from_all(files) for key, number in table.items()}
    writer = dcp.HuggingFaceStorageWriter(str(staging), files, save_distributed=True)
    try:
        _explained(
            lambda: dcp.save({}, storage_writer=writer, planner=_Saver(boxes)),
            lambda cause: RunError(f"cannot write {folder}: {cause}"),
        )
        sizes = on_first_rank(list_files)
        checksums = _checksums(staging, list(sizes), RunError)
        on_first_rank(lambda: finish(sizes, checksums))
    except RunError:
        shutil.rmtree(staging, ignore_errors=True)  # on a full disk, give the room back
        raise


def load(
    folder: Path, networks: Mapping[str, TrainedNetwork], ahead: list[Drawn] | None = None
) -> Manifest:
    """Fill the networks and their optimizers, and add to `ahead` the steps drawn in advance."""
    shapes = networks["policy"].spec.shapes()
    manifest = together(lambda: read_manifest(folder, shapes, "critic" in networks))
    known = [name for name in manifest.files if name in manifest.checksums]
    for name, found in _checksums(folder, known, InputError).items():
        if found != manifest.checksums[name]:
            raise InputError(f"{folder / name}: the checkpoint is damaged: its checksum differs")
    if AHEAD in manifest.files and ahead is not None:
        ahead += together(lambda: read_ahead(folder))
    elif AHEAD in manifest.files:
        warn_once("%s also holds episodes drawn ahead, which only `train` goes on with", folder)
    for name, network in networks.items():
        for state in STATE:
            _load_state(folder, f"{name}.{state}.", network.optimizer.shards, state)
        network.optimizer.steps = manifest.optimizer_steps[name]
    return manifest


def _checksums(folder: Path, names: list[str], failure: type[Exception]) -> dict[str, int]:
    """The ranks share the reading."""

    def of_share() -> dict[str, int]:
        share = names[dist.get_rank() :: dist.get_world_size()]
        try:
            return {name: checksum(folder / name) for name in share}
        except OSError as error:
            raise failure(f"cannot read {error.filename or folder}: {error.strerror}") from None

    return dict(sorted(item for share in from_all(together(of_share)) for item in share.items()))


def whole_state(network: TrainedNetwork, state: str) -> Iterator[tuple[str, Tensor]]:
    """One of `STATE` as whole tensors, on every rank, under Hugging Face's names."""
    shards = {shard.weight.param: shard for shard in network.optimizer.shards}
    return whole_tensors(
        network.weights,
        network.ranks,
        torch.float32,
        lambda weight: _local_state(network, shards[weight.param], state),
    )


def _local_state(network: TrainedNetwork, shard: Shard, state: str) -> Tensor:
    """One of `STATE` in the shape of its parameter. The replicas call this together."""
    param, held = shard.weight.param, getattr(shard, state)
    if not network.optimizer.is_sharded:
        return held.view(param.shape)
    whole = held.new_zeros(param.numel())
    whole[shard.span] = held
    return merge_disjoint(whole, network.ranks.replicas).view(param.shape)


def _boxes_to_save(
    networks: Mapping[str, TrainedNetwork], ranks: Ranks
) -> Iterator[tuple[str, _Box]]:
    turn = 0
    for name, network in networks.items():
        for shard in network.optimizer.shards:
            for state in STATE if shard.weight.is_counted_here(ranks) else ():
                local, turn = _local_state(network, shard, state), turn + 1
                if turn % ranks.replicas.size() != ranks.replicas.rank():
                    continue  # replicas share the writing
                for piece in shard.weight.pieces:
                    if all(piece.shape):
                        yield f"{name}.{state}.{piece.name}", _Box(piece, piece.read(local).cpu())


def _load_state(folder: Path, prefix: str, shards: list[Shard], state: str) -> None:
    # Every replica needs all its weights, but only its own part of the moments.
    needed = [shard for shard in shards if state == "master" or len(shard.master)]
    boxes = {
        prefix + piece.name: _Box(piece, torch.empty(piece.shape, dtype=torch.float32))
        for shard in needed
        for piece in shard.weight.pieces
    }
    reader = dcp.HuggingFaceStorageReader(str(folder))
    _explained(
        lambda: dcp.load({}, storage_reader=reader, planner=_Loader(boxes)),
        lambda cause: InputError(f"{folder}: the checkpoint is damaged: {cause}"),
    )
    for shard in needed:
        local = torch.zeros(shard.weight.param.shape, dtype=torch.float32)
        for piece in shard.weight.pieces:
            piece.write(local, boxes[prefix + piece.name].values)
        getattr(shard, state).copy_(local.view(-1)[shard.span])
        if state == "master":
            shard.weight.param.detach().copy_(local)


def _explained(work: Callable[[], object], error: Callable[[str], Exception]) -> None:
    """torch raises one rank's failure on all, wrapped in tracebacks; keep only the cause."""
    try:
        with without_notices():  # torch warns of its own use of a deprecated class
            work()
    except dcp.CheckpointException as failure:
        cause, _ = next(iter(failure.failures.values()))
        raise error(getattr(cause, "strerror", None) or repr(cause)) from None
