"""From a case to its settings and its commands."""

import contextlib
import json
from collections import defaultdict

from pair_draw import ranks_of
from pair_features import FROM_FILES, LAUNCHERS, SERVERS, SETTINGS, TASKS, UNREPEATABLE
from pair_inputs import adapter_folder, model_folder, plain_folder, write_rows
from pair_jobs import JOBS, OWN_GENERATOR, Result, launch_each, side_by_side
from pair_server import AnyServer, AnySGLang, write_forwarder

from rl_megatron._config import Layout

BASE = {
    "steps": 2,
    "eval_every": 1,
    "exact_chunk": 4,  # so that even these short samples are cut between CP ranks
    "optimizer.lr": 1e-3,
    "optimizer.critic_lr": 1e-3,
    "data.reward": f"{TASKS}:spread",
    "data.date": "2025-01-01",
    "sampling.prompts_per_step": 2,
    "sampling.group_size": 3,
    "sampling.max_new_tokens": 4,
    "sampling.max_turns": 2,
    "sampling.speculate": False,
}
AXES = ("dp", "tp", "cp", "pp", "vpp", "ep", "etp")
ROWS = {"sft": "sft", "dpo": "pairs", "training a reward model": "pairs", "kto": "kto"}
_OF_TURNS = ("data.env", "data.tools", "data.agent", "data.sequential_agent")


def as_flags(settings):
    return [x for key, value in settings.items() for x in ("--set", f"{key}={json.dumps(value)}")]


def is_repeatable(case):
    features = case.features
    return not features & (UNREPEATABLE - SERVERS if features & FROM_FILES else UNREPEATABLE)


class Runs:
    """The folders of the cases, under `root`.

    A case's run at its layout is `spread`. If that must repeat, `alone` is the same run, unbroken
    and on one rank. Otherwise one rank replays its last step from the samples that it kept.
    """

    def __init__(self, root):
        self.root = root
        (root / "run.toml").touch()
        write_rows(root)
        write_forwarder(root / "forwarder")

    def results(self, name):
        paths = sorted((self.root / name).glob("*.json"))
        return {path.stem: Result(*json.loads(path.read_text())) for path in paths}

    def train(self, case, out, port=1, **changes):
        settings = self.settings(case, port) | changes
        flags = as_flags(settings) + [OWN_GENERATOR] * ("own generator" in case.features)
        return ["train", self.root / "run.toml", "--out", out, *flags]

    def settings(self, case, port=1):
        features = case.features
        settings = BASE | {k: v for x in SETTINGS if x in features for k, v in SETTINGS[x].items()}
        settings |= self._models(case)
        if features & {"lag", "partial rollouts", "skip_solved"}:
            settings["steps"] = 3
        if "skip_solved" in features and features & {"lag", "partial rollouts"}:
            settings["steps"] = 4  # these draw the second epoch before the first one is scored
        if {"speculation", "partial rollouts"} <= features:
            settings["sampling.round_tokens"] = 10  # a draft follows two tokens of the same round
        if "several sources" in features or {"kto", "mini-batches"} <= features:
            settings["sampling.prompts_per_step"] = 3 + ("kto" in features)
        if "peft's adapter" in features:
            settings["lora.adapter"] = str(adapter_folder(self.root, case.family))
        if features & {"replay", "restart"} or not is_repeatable(case):
            settings |= {"save_every": 1, "keep_last": 2}
        if not is_repeatable(case):
            settings["save_rollouts"] = True
        if "shared devices" in features:
            settings["sampling.server_python"] = str(self.root / "forwarder")
            settings["sampling.server_args"] = ["--forward-to", str(port)]
        elif features & SERVERS:
            settings["sampling.urls"] = [f"http://127.0.0.1:{port}"]
        return self._with_data(features, settings)

    def _models(self, case):
        features = case.features
        # A second model is of another family where it can be.
        others = ["llama-other", "qwen3_moe-other", "granite4-other"]
        other = others[len(features) % len(others)]
        if "images" in features and "_vl" in case.family:
            other = case.family.partition("-")[0] + "-other"
        if "no family" in features and len(features) % 2:
            other = "phi-other"
        names = {
            "model": case.family,
            "teacher_model": "distill" in features and other,
            "reference_model": "reference model" in features and other,
            "critic_model": "critic's own model" in features and other,
            "data.reward_model": "reward model" in features and "qwen3_moe-scorer",
        }
        return {key: str(model_folder(self.root, name)) for key, name in names.items() if name}

    def _with_data(self, features, settings):
        kind = next((ROWS[x] for x in features & ROWS.keys()), "episodes")
        stem = self.root / (kind + "-images" * ("images" in features))
        own = {"data.prompts": f"{stem}.jsonl"}
        if features & {"evaluation", "keep_best"}:
            own["data.eval_prompts"] = f"{stem}-held-out.jsonl"
        if "several sources" not in features:
            return settings | own
        own |= {key: settings.pop(key) for key in list(settings) if key.startswith(_OF_TURNS)}
        own["data.weight"] = 2
        own = {key.replace("data.", "data.sources.main."): value for key, value in own.items()}
        return settings | own | {"data.sources.plain.prompts": str(self.root / f"{kind}.jsonl")}

    def make(self, cases):
        """Make the commands of all these cases, by their names. No failure stops the others."""
        first, launched, last = [], [], []
        by_layout = defaultdict(list)
        with contextlib.ExitStack() as servers:
            for name, case in cases.items():
                (self.root / name).mkdir()
                port = self._start_server(case, servers)
                before, spread, after = self._commands(self.root / name, case, port)
                first += before
                if case.features.isdisjoint(LAUNCHERS):
                    by_layout[tuple(sorted(case.features & set(AXES)))] += spread
                else:
                    launched += spread
                last += after
            side_by_side([(first[at::JOBS], 1) for at in range(JOBS)])
            side_by_side([(each, ranks_of(set(layout))) for layout, each in by_layout.items()])
            launch_each(launched)
        side_by_side([(last[at::JOBS], 1) for at in range(JOBS)])

    def _start_server(self, case, stack):
        if not case.features & SERVERS or case.features & FROM_FILES:
            return 1  # which nothing calls
        folder = plain_folder(self.root, case.family)
        server = (AnySGLang if "sglang" in case.features else AnyServer)(
            folder,
            takes_adapters=bool(case.features & {"lora", "peft's adapter"}),
            returns_kept_ids="top-p" in case.features,
        )
        return stack.enter_context(server).server_port

    def _commands(self, folder, case, port):
        """For one rank, then the case's layout, then one rank again. Each has its result's file."""
        settings = self.settings(case, port)
        layout = {key: value for key, value in settings.items() if key.startswith("layout.")}
        plain = {f"layout.{key}": x for key, x in Layout(max_tokens=2048).model_dump().items()}
        plain |= {"sampling.speculate": False, "sampling.batch_size": 64}
        alone, spread = folder / "alone", folder / "spread"
        before, after = {}, {}
        own = {"train": self.train(case, spread, port)}
        if "resume" in case.features:
            before["begin"] = self.train(case, spread, port, **plain, steps=1)
            own["train"].append("--resume")
        if "ray" in case.features:
            own["train"] += ["--launcher", "ray"]
        if "restart" in case.features:
            own["train"] += as_flags({"max_restarts": 1, "loggers": [f"{TASKS}:DieOnce"]})
        step = ["--step", settings["steps"]]
        if is_repeatable(case):
            before["train alone"] = self.train(case, alone, port, **plain)
            if "replay" in case.features:
                own["replay"] = ["replay", alone, *step, *as_flags(layout)]
        else:
            after["replay"] = ["replay", spread, *step, *as_flags(plain)]
        parts = before, own, after
        return [[(folder / f"{name}.json", x) for name, x in part.items()] for part in parts]
