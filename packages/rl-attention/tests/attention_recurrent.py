"""The recurrent functions in one form, with their inputs and their float64 references."""

from itertools import pairwise
from typing import NamedTuple

import torch
from attention_reference import bounds

from rl_attention import StateStep, gated_delta_rule, mamba2, short_convolution, state_shape
from rl_attention._recurrent.convolution import reference as convolution_reference
from rl_attention._recurrent.scan import reference as scan_reference

KINDS = ["delta", "mamba2", "convolution"]
FUNCTIONS = {"delta": gated_delta_rule, "mamba2": mamba2, "convolution": short_convolution}
REFERENCES = {
    "delta": scan_reference.gated_delta_rule,
    "mamba2": scan_reference.mamba2,
    "convolution": convolution_reference.short_convolution,
}
# A trunk past a segment, forks one token apart, a fork at the root, and a second root.
TRUNK = [1] * 67
TREES = [TRUNK + [2] * 70, [*TRUNK, 3, 4], [*TRUNK, 3, 5, 5], [*TRUNK, 6], [1, 7], [8] * 3]


class Case(NamedTuple):
    kind: str
    by_token: list  # the function's first arguments
    weights: list  # those that follow
    d_out: torch.Tensor
    slot: tuple  # the shape of a decoding state

    def rows(self, rows):
        return self._replace(by_token=[x[rows] for x in self.by_token], d_out=self.d_out[rows])

    def to(self, *where):
        by_token, weights = ([x.to(*where) for x in xs] for xs in (self.by_token, self.weights))
        return self._replace(by_token=by_token, weights=weights, d_out=self.d_out.to(*where))

    def differentiate(self, function):
        """The output, and every input's gradient."""
        inputs = [x.detach().requires_grad_() for x in (*self.by_token, *self.weights)]
        out = function(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, self.d_out)]

    def run(self, sequences):
        return self.differentiate(lambda *inputs: FUNCTIONS[self.kind](*inputs, sequences))

    def oracle(self, paths):
        """Each path by itself in float64. A shared token's output is taken from one of them."""

        def path_by_path(*inputs):
            by_token, weights = inputs[: len(self.by_token)], inputs[len(self.by_token) :]
            out = torch.zeros_like(self.d_out, dtype=torch.float64)
            for path in filter(None, paths):
                out[path] = REFERENCES[self.kind](*(x[path] for x in by_token), *weights)
            return out

        return self.to(torch.float64).differentiate(path_by_path)

    def step(self, step, states):
        return FUNCTIONS[self.kind](*self.by_token, *self.weights, step, states)

    def decode(self, lengths, random):
        """The samples' outputs from states of NaN, in random pieces, moving from slot to slot."""
        device = self.d_out.device
        states = torch.full((2 * len(lengths), *self.slot), torch.nan, device=device)
        out = torch.full_like(self.d_out, torch.nan)
        done, slots, firsts = [0] * len(lengths), [-1] * len(lengths), bounds(lengths).tolist()
        while done != lengths:
            live = random.sample(range(len(lengths)), len(lengths))
            counts = [min(lengths[i] - done[i], random.choice([0, 1, 1, 7, 70])) for i in live]
            sources = [slots[i] for i in live]
            rows, saves = [], []
            for i, count in zip(live, counts, strict=True):
                if count:
                    slots[i], spare = random.sample([2 * i, 2 * i + 1], 2)
                    own = [-1] * count
                    own[random.randrange(count)] = spare  # a snapshot, maybe over the source
                    saves += [*own[:-1], slots[i]]
                    rows += range(firsts[i] + done[i], firsts[i] + done[i] + count)
                    done[i] += count
            out[rows] = self.rows(rows).step(StateStep(sources, counts, saves, device), states)
        return out


def make_case(kind, tokens, groups=2, members=2, key_dim=12, value_dim=20, size=4, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    heads = groups * members
    if kind == "convolution":
        channels = heads * value_dim
        x, d_out = normal(2, tokens, channels)
        weights = [normal(channels, size) / 2, normal(channels)]
        return Case(kind, [x], weights, d_out, (size - 1, channels))
    q, k = normal(2, tokens, groups, key_dim) / key_dim**0.5
    v, d_out = normal(2, tokens, heads, value_dim)
    # From heads that remember a thousand tokens to ones that forget at once.
    log_decay = -torch.logspace(-3, 1, heads) * normal(tokens, heads).abs()
    gates = [log_decay, normal(tokens, heads).sigmoid()]
    gates += [normal(tokens, heads)] * (kind == "mamba2")
    return Case(kind, [q, k, v, *gates], [], d_out, state_shape(heads, key_dim, value_dim))


def plain_paths(lengths):
    return [list(range(first, end)) for first, end in pairwise(bounds(lengths).tolist())]
