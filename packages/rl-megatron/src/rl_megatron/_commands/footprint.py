"""How much memory a rank needs, worked out from the models' configs and the settings alone."""

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from rl_megatron._batch.budget import micro_batch_tokens
from rl_megatron._config import Layout, RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.run import needs_undo_copy
from rl_megatron._config.sources import source_configs
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.declarations import KVPages, RecurrentState, Sharding, WeightSpec
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.layouts import stage_layers
from rl_megatron._families.quantized import ELEMENT_BYTES
from rl_megatron._families.spec import SHARD_BYTES, ModelSpec

_MIB = 1 << 20
_CPU_RUNTIME = 600 * _MIB  # Python, torch, Megatron and the kernels, as measured
_GPU_RUNTIME = 2048 * _MIB  # a guess at CUDA's context, NCCL's buffers and the allocator's slack
_CPU_TILE, _GPU_TILE, _LEAST_TILE_TOKENS = 80 * _MIB, 1024 * _MIB, 256  # rl-ppo-fused's head
_COLUMNS = 8  # float32 values that a rank holds for each response token of the step
_EXACT_SUM = 5  # further bytes for each element of a gradient that is summed exactly

ACTIVATIONS = "activations"
CACHE = "KV cache"
COPY = "copy for saving"
UNDO = "copy for undoing"
EXCHANGE = "buffer for exchanges"


@dataclass(frozen=True)
class Workload:
    config: RunConfig
    policy: ModelSpec
    frozen: dict[str, ModelSpec]  # by role: those with weights of their own
    prompt_tokens: int
    on_cpu: bool
    critic: ModelSpec | None = None  # if it is not of the policy's model

    @property
    def group_size(self) -> int:
        needs = needs_of(self.config.algorithm)
        return self.config.sampling.group_size if needs.samples else self.kept_together

    @functools.cached_property
    def kept_together(self) -> int:
        """How many samples no micro-batch may part."""
        return 2 if needs_of(self.config.algorithm).data == "pairs" else 1

    @property
    def answers(self) -> int:
        return self.config.sampling.prompts_per_step * self.group_size

    @functools.cached_property
    def response_tokens(self) -> int:
        """Of the longest sample."""
        most = max(map(_most_new_tokens, source_configs(self.config).values()))
        return min(most, self.policy.context_length - self.prompt_tokens)

    @property
    def sample_tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens

    def max_tokens(self, layout: Layout) -> int:
        dtype = self.config.dtype
        return micro_batch_tokens(
            self.policy, layout, dtype, self.sample_tokens, on_cpu=self.on_cpu
        )

    def micro_batches(self, layout: Layout) -> tuple[int, int]:
        """How many a rank has in an optimizer step, and the most tokens that it holds of one."""
        samples = math.ceil(self.answers / self.config.algorithm.mini_batches / layout.dp)
        room = max(1, self.max_tokens(layout) * layout.cp // self.sample_tokens)
        count = math.ceil(samples / room)
        tokens = math.ceil(samples / count) * self.sample_tokens
        if self.group_size > 1 and layout.share_prompts and samples > room > 1:
            # Shared prompts leave room for more answers.
            tokens = self.max_tokens(layout) * layout.cp
        tokens = max(tokens, self.prompt_tokens + self.kept_together * self.response_tokens)
        return count, math.ceil(tokens / layout.cp)


def _most_new_tokens(source: RunConfig) -> int:
    data, sampling = source.data, source.sampling
    if data.agent or data.agent_command:
        return sampling.max_calls * sampling.max_new_tokens
    return (sampling.max_turns if data.env or data.tools else 1) * sampling.max_new_tokens


class Footprint:
    def __init__(self, work: Workload) -> None:
        self._work = work
        self._size = 2 if work.config.dtype == "bfloat16" else 4  # bytes of a weight
        self._policy = _Elements(work.policy, self._size)
        self._critic = _Elements(work.critic, self._size) if work.critic else self._policy
        self._frozen = {role: _Elements(spec, self._size) for role, spec in work.frozen.items()}

    def fullest(self, layout: Layout) -> dict[str, float]:
        """The bytes of each part, on the pipeline stage that needs the most."""
        stages = {0, min(1, layout.pp - 1), layout.pp - 1}
        return max((self.parts(layout, stage) for stage in sorted(stages)), key=self.peak)

    def peak(self, parts: dict[str, float]) -> float:
        """The activations' memory then serves a CPU's copy, or a GPU's cache."""
        if self._work.on_cpu:
            return sum(parts.values()) - min(parts[ACTIVATIONS], parts[COPY])
        on_host = parts[COPY] + parts.get(UNDO, 0.0)
        return sum(parts.values()) - on_host - min(parts[ACTIVATIONS], parts[CACHE])

    def parts(self, layout: Layout, stage: int) -> dict[str, float]:
        work = self._work
        size = self._size
        config = work.config
        parts: dict[str, float] = {}
        copy = self._model_files(layout)
        for role in ("policy", "critic")[: 1 + config.algorithm.has_critic]:
            elements = self._policy if role == "policy" else self._critic
            has_head = role == "policy" and not needs_of(config.algorithm).scorer
            held = elements.held(layout, stage, has_head=has_head)
            trained = held.adapter if config.lora.is_on else held.model
            state = trained.sharded if layout.distributed_optimizer else trained.whole
            borrows = role == "critic" and config.lora.is_on and work.critic is None
            frozen = held.frozen_bytes if config.lora.is_on and not borrows else 0
            if not config.lora.is_on and stage == 0:
                frozen = size * elements.frozen_tower
            own = {
                "weights": size * trained.whole + frozen,
                "gradients": 4 * trained.whole + (_EXACT_SUM * state if config.exact else 0),
                "optimizer": (8 if size == 4 else 12) * state,
            }
            parts |= own if role == "policy" else {role: sum(own.values())}
            copy += 12 * trained.sharded
            if work.on_cpu and state < trained.whole:
                # gloo scatters and gathers through a temporary, and the heap keeps its memory.
                # The policy and the critic take turns in it.
                parts[EXCHANGE] = max(parts.get(EXCHANGE, 0.0), 4 * trained.whole)
        if needs_undo_copy(config) and not work.on_cpu:  # where it is a file
            parts[UNDO] = copy - self._model_files(layout)
        for role, elements in self._frozen.items():
            parts[role] = elements.held(layout, stage, has_head=True).frozen_bytes
        return parts | {
            ACTIVATIONS: self._activations(layout, stage) + self._head(layout, stage),
            CACHE: self._cache(layout, stage),
            "the step's tokens": 4 * _COLUMNS * work.answers * work.response_tokens,
            "runtime": _CPU_RUNTIME if work.on_cpu else _GPU_RUNTIME,
            COPY: copy,
        }

    def _model_files(self, layout: Layout) -> float:
        """The ranks share out the files of `hf/` whole."""
        total = (4 if self._work.config.lora.is_on else self._size) * self._policy.total
        return min(total, math.ceil(total / SHARD_BYTES / layout.world_size) * SHARD_BYTES)

    def _activations(self, layout: Layout, stage: int) -> float:
        spec = self._work.policy
        count, tokens = self._work.micro_batches(layout)
        layers = self._policy.layers(layout, stage)
        by_layer = self._policy.activations(layout.tp)
        kept = [by_layer[at] for at in layers]
        # CP gathers one layer's keys and values at a time.
        keys = max((max(x.kv_heads, layout.tp) * x.head_dim for x in spec.pages), default=0)
        # A stage holds a micro-batch until its gradient has come back from the last.
        waiting = layout.pp - stage + (layout.pp - 1 - stage) / layout.vpp * (layout.vpp > 1)
        saved = min(count, waiting) * (len(kept) * spec.width if layout.recompute else sum(kept))
        passing = (2 if layout.recompute else 1) * max(kept) + 4 * keys * (layout.cp - 1)
        return self._size * tokens * ((saved + passing) / layout.tp + 2 * spec.width)

    def _head(self, layout: Layout, stage: int) -> float:
        if stage < layout.pp - 1 or needs_of(self._work.config.algorithm).scorer:
            return 0
        work = self._work
        spec = work.policy
        _, tokens = work.micro_batches(layout)
        row = 4 * spec.vocab_size / layout.tp
        tile = max(_CPU_TILE if work.on_cpu else _GPU_TILE, _LEAST_TILE_TOKENS * row)
        widened = row * spec.width if work.on_cpu and self._size == 2 else 0
        return min(tile, tokens * row) + widened + 8 * tokens * spec.width

    def _cache(self, layout: Layout, stage: int) -> float:
        """On a GPU the least that will do, since the cache takes whatever room is free."""
        work = self._work
        sampling = work.config.sampling
        if sampling.uses_servers or not needs_of(work.config.algorithm).samples:
            return 0
        pages = (x for at in self._policy.layers(layout, stage) for x in self._policy.pages[at])
        token = 2 * self._size * sum(max(1, x.kv_heads // layout.tp) * x.head_dim for x in pages)
        states = sum(self._policy.states[at] for at in self._policy.layers(layout, stage))
        slot = 4 * states / layout.tp
        if not work.on_cpu:
            return (sampling.cache_gib or 0) * 2**30 or token * work.sample_tokens + 2 * slot
        prompts = math.ceil(sampling.prompts_per_step / (layout.dp * layout.cp))
        tokens = prompts * (work.prompt_tokens + work.group_size * work.response_tokens)
        slots = prompts * (1 + 2 * work.group_size)  # each answer's own, and snapshots
        return min(token * tokens + slot * slots, (sampling.cache_gib or 2) * 2**30)


@dataclass(frozen=True)
class _Count:
    whole: float  # the elements on one rank
    sharded: float  # its share of them among its replicas


@dataclass(frozen=True)
class _StageCounts:
    model: _Count
    adapter: _Count
    frozen_bytes: float  # of the model, if it is not trained


class _Elements:
    """A model's elements, by where they lie and how ranks share them out."""

    def __init__(self, spec: ModelSpec, size: int) -> None:
        self._spec = spec
        self._model: Counter[tuple[int | str, str]] = Counter()
        self._adapter: Counter[tuple[int | str, str]] = Counter()
        self._frozen_bytes: Counter[tuple[int | str, str]] = Counter()
        # The search asks for the same stages thousands of times.
        self._layers: dict[tuple[int, ...], list[int]] = {}
        self._sums: dict[tuple[int, ...], list[list[int]]] = {}
        self._activations: dict[int, list[int]] = {}
        model = spec.model
        self.pages = [declared(layer, KVPages) for layer in model.layers]
        self.states = [sum(x.numbers for x in declared(y, RecurrentState)) for y in model.layers]
        places: dict[WeightSpec, int | str] = {model.output: "output"}
        for number, layer in enumerate(model.layers):
            places |= dict.fromkeys(declared(layer, WeightSpec), number)
        places |= dict.fromkeys(declared(model.input, WeightSpec), "input")
        places |= dict.fromkeys(declared(model.head, WeightSpec), "head")
        # By name, since the parts of a fused module share one.
        factors: dict[str, tuple[int | str, WeightSpec]] = {}
        for weight, tensor in spec.tensors.items():
            if weight not in spec.frozen:
                self._model[places[weight], weight.sharding] += math.prod(weight.shape)
            each = ELEMENT_BYTES[spec.packed[weight]] if weight in spec.packed else size
            self._frozen_bytes[places[weight], weight.sharding] += int(
                each * math.prod(weight.shape)
            )
            factors |= {x.name: (places[weight], x.weight) for x in spec.factors(tensor)}
        # Each stage unpacks its quantised matrices in room for the largest.
        stacks = (x.weights for x in declared(model, Linear) if x.weights[0] in spec.packed)
        self._room: Counter[str] = Counter()
        for stack in stacks:
            self._room |= Counter(
                {stack[0].sharding: size * sum(math.prod(x.shape) for x in stack)}
            )
        for place, factor in factors.values():
            self._adapter[place, factor.sharding] += math.prod(factor.shape)
        self.frozen_tower = sum(math.prod(weight.shape) for weight in spec.frozen)
        self.total = self._model.total() + self.frozen_tower

    def activations(self, tp: int) -> list[int]:
        """What each layer keeps of a token for the backward pass, over all TP ranks."""
        if tp not in self._activations:
            self._activations[tp] = [layer.activations(tp) for layer in self._spec.model.layers]
        return self._activations[tp]

    def layers(self, layout: Layout, stage: int) -> list[int]:
        if (key := (layout.pp, layout.vpp, stage)) not in self._layers:
            stages = stage_layers(self._spec, layout)[stage :: layout.pp]
            self._layers[key] = [layer for some in stages for layer in some]
        return self._layers[key]

    def held(self, layout: Layout, stage: int, *, has_head: bool) -> _StageCounts:
        if (key := (layout.pp, layout.vpp, stage, has_head)) not in self._sums:
            places: set[int | str] = {*self.layers(layout, stage), *["input"] * (stage == 0)}
            if stage == layout.pp - 1:
                places |= {
                    "head",
                    *["input" if self._spec.model.head.tied else "output"] * has_head,
                }
            self._sums[key] = [
                [sum(elements[at, sharding] for at in places) for sharding in get_args(Sharding)]
                for elements in (self._model, self._adapter, self._frozen_bytes)
            ]

        def count(replicated: int, column: int, row: int, by_ep: int) -> _Count:
            dense = replicated + (column + row) / layout.tp
            replicas = layout.dp * layout.cp
            return _Count(
                dense + by_ep / layout.ep / layout.etp, (dense + by_ep / layout.tp) / replicas
            )

        model, adapter, frozen = itertools.starmap(count, self._sums[key])
        kinds = get_args(Sharding)
        room = max(count(*(self._room[x] * (x == kind) for x in kinds)).whole for kind in kinds)
        return _StageCounts(model, adapter, frozen.whole + room)
