"""The `[layout]` table."""

from rl_megatron._config.section import Count, Section


class Layout(Section):
    """How the work is spread over ranks. It sets speed and memory, never the result."""

    dp: Count = 1
    tp: Count = 1
    cp: Count = 1
    pp: Count = 1
    vpp: Count = 1
    max_tokens: Count = 2048
    distributed_optimizer: bool = False
    recompute: bool = False
    share_prompts: bool = True
    ep: Count = 1  # of the ranks that the other sizes give

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.cp * self.pp
