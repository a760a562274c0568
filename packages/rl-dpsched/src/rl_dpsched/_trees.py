"""Prefix trees, found from token ids."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from rl_dpsched._checks import as_list, whole_number
from rl_dpsched._cost import Cost
from rl_dpsched._forest import Forest, lay_out
from rl_dpsched._token_rows import TOKEN, checked_ids, depth_first, openings, with_keys
from rl_dpsched._trie import Trie


class PrefixTrees:
    """Finds the tokens that samples open with in common, so that a model can compute them once.

    Pass it to `plan` in place of the lengths, and each micro-batch of the plan to `forest`.

    Args:
        samples: Each sample's token ids, as a list, an array or a CPU tensor. A read-only array
            is not copied, so its ids must stay as they are.
        keys: For each sample, an integer or an array of them for every token, such as the experts
            that it was routed to. A token is then shared only if its key, and those of all
            tokens before it, are equal too.
        min_shared: A common prefix shorter than this is not shared, so that an opening token does
            not make one tree of unrelated samples.
    """

    def __init__(
        self,
        samples: Iterable[ArrayLike],
        *,
        keys: Iterable[ArrayLike] | None = None,
        min_shared: int = 3,
    ) -> None:
        min_shared = whole_number("min_shared", min_shared)
        self._samples = [checked_ids(index, sample) for index, sample in enumerate(samples)]
        lengths = np.fromiter(map(len, self._samples), np.int64)
        if keys is None:
            words = openings(self._samples)
            width = TOKEN.itemsize
        else:
            words, width = with_keys(self._samples, keys)
        order, shared = depth_first(words, width, min_shared)
        self._trie = Trie(order, lengths[order], shared)

    def __len__(self) -> int:
        return len(self._samples)

    def forest(self, samples: Sequence[int] | None = None) -> Forest:
        """Lay out the samples with these indices, or all, with each shared token once."""
        asked = self._leaves(samples)
        places = np.argsort(asked)
        leaves, shared = self._trie.shared([asked[places].tolist()])
        rows = [self._samples[index] for index in self._trie.samples[leaves]]
        return lay_out(rows, shared.tolist(), places.tolist())

    def cut(self, max_tokens: int | None, samples: Sequence[int] | None = None) -> list[list[int]]:
        """The sample indices of each tree, once those over `max_tokens` distinct tokens are cut.

        The cuts fall where the fewest tokens are computed twice. A sample over the limit stays
        whole, with the samples that are its prefixes. `samples` chooses some; the others then make
        no difference.
        """
        limit = None if max_tokens is None else whole_number("max_tokens", max_tokens)
        trees = self._trie.cut(np.sort(self._leaves(samples)).tolist(), limit)
        return [self._trie.samples[tree].tolist() for tree in trees]

    def costs(self, forests: Iterable[Sequence[int]], cost: Cost | None = None) -> list[float]:
        """What each of these lists of sample indices costs as a forest; by default, its tokens."""
        leaves = [np.sort(self._leaves(samples)).tolist() for samples in forests]
        return self._trie.costs(leaves, cost).tolist()

    def _leaves(self, samples: Sequence[int] | None) -> np.ndarray:
        if samples is None:
            return self._trie.leaves
        most = len(self) - 1
        indices = [
            whole_number("a sample index", index, least=0, most=most)
            for index in as_list("samples", samples)
        ]
        if len(set(indices)) < len(indices):
            raise ValueError("samples has the same index twice")
        return self._trie.leaves[indices]


def trie_of(trees: PrefixTrees) -> Trie:
    return trees._trie
