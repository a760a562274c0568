"""What weighs most in one step: its samples, its tokens and each layer's gradient."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rl_envs.support import escaped
from rl_megatron._commands.tables import table
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all, on_first_rank
from rl_megatron._dist.large_values import from_all_large
from rl_megatron._families.tokenizer import load_tokenizer
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._learner.token_loss import Outputs

_LAYER = re.compile(r"^.*?\.\d+(?=\.)")  # the name of a tensor, up to its first number
_SHOWN_TOKENS = 12
_SHOWN_CHARACTERS = 60


class Breakdown:
    """Watches the networks' next update. All ranks make the same calls."""

    def __init__(self, networks: Mapping[str, TrainedNetwork], samples: Sequence[Sample]) -> None:
        self._networks = networks
        self._samples = samples
        # Rows of sample, position, id, loss and log-probability. float64 holds each of them.
        self._tokens = [np.zeros((0, 5))]
        self._squares: dict[str, list[dict[str, float]]] = {role: [] for role in networks}
        self._term = "loss"
        networks["policy"].on_losses = functools.partial(self._note_losses, "loss")
        # A loss of whole samples has no term for a token, only its derivative by their scores.
        networks["policy"].on_slopes = functools.partial(self._note_losses, "slope")
        for role, network in networks.items():
            network.on_gradient = functools.partial(self._note_gradient, role)

    def sections(self, top: int) -> Iterator[str]:
        """After the update."""
        tokens = np.concatenate(from_all_large(np.concatenate(self._tokens)))
        term = max(from_all(self._term))  # a rank that holds no results has seen neither
        if top and len(tokens):
            yield from on_first_rank(lambda: list(self._of_loss(tokens, top, term)))
        for role, steps in self._squares.items():
            if steps:
                yield self._of_gradient(role, steps)

    def _note_losses(self, term: str, outputs: Outputs, losses: Tensor) -> None:
        self._term = term
        columns = outputs.samples, outputs.positions, outputs.ids, losses, outputs.scores.detach()
        self._tokens.append(torch.stack([x.cpu().double() for x in columns], 1).numpy())

    def _note_gradient(self, role: str) -> None:
        network = self._networks[role]
        own: dict[str, float] = defaultdict(float)
        for shard in network.optimizer.shards:
            weight = shard.weight
            if weight.is_counted_here(network.ranks) and weight.owned.stop > weight.owned.start:
                # A parameter never spans layers, so its first tensor names the layer.
                own[_layer(weight.pieces[0].name)] += shard.grad.double().square().sum().item()
        squares: dict[str, float] = defaultdict(float)
        for layer, total in (item for some in from_all(own) for item in some.items()):
            squares[layer] += total
        self._squares[role].append(squares)

    def _of_loss(self, rows: np.ndarray, top: int, term: str) -> Iterator[str]:
        """A token that is trained in several epochs has the sum of its terms."""
        keys, first, inverse = np.unique(rows[:, :3], True, True, axis=0)
        samples, positions, ids = keys.astype(int).T
        losses = np.bincount(inverse.ravel(), rows[:, 3])
        log_probs = rows[first, 4]
        # Terms of both signs cancel in the loss, but not in its gradient.
        sizes = np.nan_to_num(np.abs(losses), nan=np.inf, posinf=np.inf)
        total = sizes[np.isfinite(sizes)].sum() or 1.0
        tokenizer = load_tokenizer(self._networks["policy"].spec)

        def text(tokens: Sequence[int]) -> str:
            plain = [int(token) for token in tokens]
            shown = repr(tokenizer.decode(plain) if tokenizer else plain)
            return escaped(shown[:_SHOWN_CHARACTERS] + "..." * (len(shown) > _SHOWN_CHARACTERS))

        by_sample = np.bincount(samples, sizes)
        lines = [["sample", "group", "reward", "tokens", term, "share"]]
        texts = ["begins"]
        for index in sorted(set(samples), key=lambda at: (-by_sample[at], at))[:top]:
            own = samples == index
            # An algorithm may train on samples that it has made itself.
            given = self._samples[index] if index < len(self._samples) else None
            group = escaped(str(given.group_index)) if given else ""
            reward = f"{given.reward:.3f}" if given else ""
            figures = f"{own.sum()}", f"{losses[own].sum():.4g}", f"{by_sample[index] / total:.1%}"
            lines.append([str(index), group, reward, *figures])
            texts.append(text(ids[own][:_SHOWN_TOKENS]))
        yield "the samples that weigh most in the policy's loss:\n" + _with_texts(lines, texts)

        score = "score" if self._networks["policy"].gives_values else "log-probability"
        lines = [["sample", "position", score, term, "share"]]
        texts = ["token"]
        # A sample's terms are often equal, and the least likely token then moves the weights most.
        for at in np.lexsort((log_probs, -sizes))[:top]:
            figures = f"{log_probs[at]:.3f}", f"{losses[at]:.4g}", f"{sizes[at] / total:.1%}"
            lines.append([str(samples[at]), str(positions[at]), *figures])
            texts.append(text([ids[at]]))
        yield "the tokens that weigh most in it:\n" + _with_texts(lines, texts)

    def _of_gradient(self, role: str, steps: Sequence[dict[str, float]]) -> str:
        totals = [math.fsum(squares.values()) for squares in steps]
        worst = int(np.argmax(totals))  # which takes a NaN for the largest
        squares, total = steps[worst], totals[worst]
        order = list(dict.fromkeys(map(_layer, self._networks[role].spec.shapes())))
        layers = sorted(squares, key=lambda x: (order.index(x) if x in order else len(order), x))
        rows = [["layer", "norm", "share"]]
        rows += [
            [x, f"{squares[x] ** 0.5:.4g}", f"{squares[x] / (total or 1):.1%}"] for x in layers
        ]
        rows.append(["(all)", f"{total**0.5:.4g}", ""])
        which = f", in the largest of {len(steps)} optimizer steps (number {worst + 1})"
        return f"the {role}'s gradient before clipping{which * (len(steps) > 1)}:\n{table(rows)}"


def _layer(tensor: str) -> str:
    return found[0] if (found := _LAYER.match(tensor)) else tensor.removesuffix(".weight")


def _with_texts(rows: Sequence[Sequence[str]], texts: Sequence[str]) -> str:
    lines = table(rows).splitlines()
    return "\n".join(f"{line}  {text}" for line, text in zip(lines, texts, strict=True))
