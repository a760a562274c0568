"""The float64 oracle, in plain autograd, and inputs to try it on."""

import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist

from rl_ppo_fused import KeptIds

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def oracle(logits, targets, temperature=1.0, keep_mask=None, vocab_size=None):
    """Log-probabilities and entropy of unsharded logits."""
    if torch.is_tensor(vocab_size):
        padding = torch.arange(logits.shape[1], device=logits.device) >= vocab_size[:, None]
        logits, vocab_size = logits.masked_fill(padding, -torch.inf), None
    temperature = torch.as_tensor(temperature, dtype=torch.float64, device=logits.device)
    scaled = logits.double()[:, :vocab_size] / temperature.reshape(-1, 1)
    log_softmax = scaled.log_softmax(1)
    entropy = -(log_softmax.exp() * log_softmax.clamp(min=-1e4)).sum(1)
    if keep_mask is not None:
        kept = keep_mask[:, :vocab_size].scatter(1, targets[:, None], True)
        log_softmax = scaled.masked_fill(~kept, -torch.inf).log_softmax(1)
    return log_softmax.gather(1, targets[:, None])[:, 0], entropy


def sparse(mask, unmasked=None):
    """The rows that `unmasked` marks also list `KeptIds.ALL`."""
    unmasked = mask.new_zeros(len(mask)) if unmasked is None else unmasked
    listed = torch.cat([unmasked[:, None], mask], dim=1)
    counts = torch.nn.functional.pad(listed.sum(1), (1, 0))
    return KeptIds(listed.nonzero()[:, 1] + KeptIds.ALL, counts.cumsum(0))


def row_product(a, b, *, leaves=1, out=None):
    """A slow product whose every output is a chain over each leaf, and then their pairwise sum."""
    assert a.dtype == b.dtype
    terms = a.double()[:, :, None] * b.double()
    sums = list(terms.view(len(a), leaves, -1, b.shape[1]).cumsum(2)[:, :, -1].float().unbind(1))
    while len(sums) > 1:
        sums = [sum(sums[i + 1 : i + 2], sums[i]) for i in range(0, len(sums), 2)]
    return sums[0] if out is None else out.copy_(sums[0])


def assert_within(actual, expected, bound):
    """`bound` is absolute. A half-precision result may also be off by its last place."""
    last_place = 0 if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), expected.double(), atol=bound, rtol=last_place)


def shard(tensor, dim, group):
    if group is None:
        return tensor
    return tensor.tensor_split(dist.get_world_size(group), dim)[dist.get_rank(group)]


@dataclass
class Case:
    """Random per-token inputs with some of the options on. The same on every rank."""

    tokens: int
    columns: int
    vocab_size: int | torch.Tensor | None = None
    keep: str | None = None  # "dense" or "sparse"
    heat: str | None = None  # "number" or "each"
    entropy: bool = True
    device: str = "cpu"
    seed: int = 0
    scale: float = 1.0
    cap: float | None = None

    def __post_init__(self):
        self.random = torch.Generator().manual_seed(self.seed)
        each = torch.is_tensor(self.vocab_size)
        vocab = self.columns if each else self.vocab_size or self.columns
        self.targets = torch.randint(vocab, (self.tokens,), generator=self.random).to(self.device)
        self.targets[:1], self.targets[1:2] = vocab - 1, 0
        limits = torch.as_tensor(self.vocab_size if each else vocab, device=self.device)
        self.targets %= limits
        self.real = torch.arange(self.columns, device=self.device) < limits.view(-1, 1)
        self.temperature = {None: 1.0, "number": 0.7, "each": 0.7 + self.rand(self.tokens)}[
            self.heat
        ]
        self.mask = None
        if self.keep:
            # Rows run from keeping nothing to keeping everything.
            share = torch.linspace(0, 1, self.tokens, device=self.device)[:, None] ** 3
            self.mask = self.rand(self.tokens, self.columns) < share
        self.upstream = 2 * self.rand(2, self.tokens) - 1

    def rand(self, *shape):
        return torch.rand(shape, generator=self.random).to(self.device)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.random).to(self.device)

    def keep_mask(self, group=None):
        if self.keep == "sparse":
            return sparse(self.mask & self.real)
        return self.keep and shard(self.mask, 1, group)

    def options(self, group=None):
        return {
            "group": group,
            "temperature": self.temperature,
            "keep_mask": self.keep_mask(group),
            "vocab_size": self.vocab_size,
            "entropy": self.entropy,
            "logit_scale": self.scale,
            "soft_cap": self.cap,
        }

    def oracle(self, logits):
        logits = self.scale * logits.double()
        if self.cap:
            logits = self.cap * (logits / self.cap).tanh()
        return oracle(logits, self.targets, self.temperature, self.mask, self.vocab_size)

    def token_losses(self, rows, log_probs, entropy):
        losses = self.upstream[0, rows] * log_probs
        return losses + self.upstream[1, rows] * entropy if self.entropy else losses

    def loss(self, scores):
        return self.token_losses(slice(None), *scores).sum()


def every_option(tokens, columns, vocab_size, device):
    options = itertools.product(
        (None, vocab_size), (None, "dense", "sparse"), (None, "number", "each"), (False, True)
    )
    return [Case(tokens, columns, *on, device, seed) for seed, on in enumerate(options)]
