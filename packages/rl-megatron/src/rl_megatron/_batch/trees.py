"""Which samples form one *sequence*: a prefix tree, or in exact mode a bundle of small ones.

Attention keeps sequences apart, and CP cuts each by its own length.
"""

import numpy as np

import rl_dpsched
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._config import TrainerConfig
from rl_megatron._dist.notices import warn_once
from rl_megatron._families.spec import ModelSpec

_BUNDLE_CHUNKS = 4


def find_trees(
    batch: TokenBatch, config: TrainerConfig, spec: ModelSpec | None = None
) -> rl_dpsched.PrefixTrees:
    """The trees of the samples that are computed. Their sample `i` is `batch.trained[i]`.

    A batch with images needs `spec`, which says where they lie.
    """
    samples = [_read_only(batch[index].tokens) for index in batch.trained]
    if config.exact and config.exact_tree_tokens and not config.layout.share_prompts:
        warn_once(
            "Exact mode ignores layout.share_prompts, since no layout may change a bit. "
            "Set exact_tree_tokens = 0 to share nothing."
        )
    if config.exact_tree_tokens if config.exact else config.layout.share_prompts:
        return rl_dpsched.PrefixTrees(samples, keys=batch.token_keys(spec))
    return rl_dpsched.PrefixTrees(samples, min_shared=max(map(len, samples), default=0) + 1)


def _read_only(tokens: np.ndarray) -> np.ndarray:
    """A view, which `PrefixTrees` does not copy."""
    view = tokens.view()
    view.flags.writeable = False
    return view


def exact_sequences(
    trees: rl_dpsched.PrefixTrees, config: TrainerConfig, groups: list[list[int]] | None = None
) -> list[list[int]]:
    """Sequences that depend on the data alone, as they set the order of a gradient's sums.

    Each chunk costs a term of every weight's gradient, and a sequence's last is seldom full. So
    trees of less than a few chunks are bundled. With `groups`, each of those is a tree.
    """
    limit = config.exact_tree_tokens or None
    whole = groups or trees.cut(limit)
    room = _BUNDLE_CHUNKS * config.exact_chunk
    room = min(room, limit or room)
    sizes = list(map(int, trees.costs(whole)))
    short = [index for index, size in enumerate(sizes) if size < room]
    sequences = [tree for tree, size in zip(whole, sizes, strict=True) if size >= room]
    if short:
        layout = rl_dpsched.Layout(max_tokens_per_gpu=room)
        for bundle in rl_dpsched.plan([sizes[i] for i in short], layout).steps[0].ranks[0]:
            sequences.append([sample for at in bundle for sample in whole[short[at]]])
    return sequences
