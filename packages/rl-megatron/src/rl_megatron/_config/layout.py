"""The `[layout]` table."""

from rl_megatron._config.section import Count, Section

#: The most tokens of a micro-batch or of a step of the sampler, unless `max_tokens` says otherwise.
MOST_TOKENS = 2048


class Layout(Section):
    """How the work is spread over ranks. It sets speed and memory, never the result."""

    dp: Count = 1
    tp: Count = 1
    cp: Count = 1
    pp: Count = 1
    vpp: Count = 1
    max_tokens: Count | None = None
    distributed_optimizer: bool = False
    recompute: bool = False
    share_prompts: bool = True
    ep: Count = 1  # of the ranks that the other sizes give
    etp: Count = 1  # of the TP ranks, those that share one expert

    @property
    def token_limit(self) -> int:
        """`max_tokens`, or what its default never exceeds."""
        return self.max_tokens or MOST_TOKENS

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.cp * self.pp
