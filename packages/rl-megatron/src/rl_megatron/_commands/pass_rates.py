"""`eval --write-prompts`: the prompts again, with their pass rates."""

import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rl_envs import Prompt, read_prompts
from rl_envs.support import with_column
from rl_megatron._config import RunConfig
from rl_megatron._errors import InputError
from rl_megatron._files import flush, ledger, scratch, writing

_COLUMN = "pass_rate"


@dataclass(frozen=True)
class RatedPrompts:
    """A file to write. With `bounds`, it has only the prompts whose rate is within them."""

    path: Path
    bounds: Sequence[float] | None

    def check(self, source: RunConfig, prompts: Sequence[Prompt]) -> None:
        """Refuse now what would fail once all the answers have been drawn."""
        flag = f"--write-prompts {self.path}"
        if os.path.lexists(self.path):
            raise InputError(f"{flag}: it exists already; remove it, or choose another name")
        folder = next(filter(os.path.lexists, self.path.parents))
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"{flag}: {folder} is no folder that can be written to")
        answers = source.eval_answers
        if not any(self._keeps(passed / answers) for passed in range(answers + 1)):
            raise InputError(
                f"--pass-rate {' '.join(map(str, self.bounds or ()))}: no rate of {answers} "
                "answer(s) lies between these; give LOW and HIGH from 0 to 1, and more --answers"
            )
        # A format may lack a way to say what a row says, so write them all and read them back.
        data = source.data
        content = with_column(str(self.path), prompts, _COLUMN, [0.0] * len(prompts), data.encoding)
        with tempfile.NamedTemporaryFile(suffix=self.path.suffix, buffering=0) as trial:
            trial.write(content)
            try:
                read = read_prompts(
                    trial.name,
                    prompt_key=data.prompt_key,
                    label_key=data.label_key,
                    encoding=data.encoding,
                )
                is_same = list(map(_meaning, read)) == list(map(_meaning, prompts))
            except InputError:
                is_same = False
        if not is_same:
            raise InputError(
                f"{flag}: these rows would not read back as the same prompts. Keep the format of "
                "their file, and write files with different columns one at a time"
            )

    def write(
        self, source: RunConfig, prompts: Sequence[Prompt], rewards: Sequence[Sequence[float]]
    ) -> str:
        """Returns what to tell the user."""
        pass_reward = source.eval_pass_reward
        rates = [sum(x >= pass_reward for x in own) / len(own) if own else None for own in rewards]
        kept = [at for at, rate in enumerate(rates) if self._keeps(rate)]
        if not kept:
            counts = Counter(rate for rate in rates if rate is not None)
            found = ", ".join(f"{counts[rate]:,} at {rate:.3g}" for rate in sorted(counts))
            raise InputError(
                f"no prompt's pass rate is in the range, so {self.path} is not written. "
                f"The prompts' rates are: {found or 'none'}"
            )
        chosen = [prompts[at] for at in kept]
        rates = [rates[at] for at in kept]
        content = with_column(str(self.path), chosen, _COLUMN, rates, source.data.encoding)
        staging = scratch(self.path, "partial")
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                staging.write_bytes(content)
                flush(staging)
                if os.path.lexists(self.path):  # it came meanwhile
                    ledger.move_aside(self.path)
                staging.replace(self.path)
            finally:
                staging.unlink(missing_ok=True)
        return f"wrote {len(kept):,} of {len(prompts):,} prompts to {self.path}"

    def _keeps(self, rate: float | None) -> bool:
        if self.bounds is None:
            return True
        return rate is not None and self.bounds[0] <= rate <= self.bounds[1]


def _meaning(prompt: Prompt) -> tuple[object, ...]:
    return prompt.content, prompt.label, prompt.chat_template_kwargs
