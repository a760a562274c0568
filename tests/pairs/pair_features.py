"""Every feature of a run, the settings that turn it on, and the pairs that are refused.

A new feature takes one entry in `GROUPS`. The draw then pairs it with all the others.
"""

import sys
from pathlib import Path

TASKS = Path(__file__).with_name("pair_tasks.py")

# Families that share a mechanism count as one feature, and take turns.
MODELS = {
    "dense layers": [
        *("llama", "llama_biases", "qwen2", "qwen3", "granite", "olmo2", "smollm3", "ministral3"),
        *("idefics3_vl", "qwen3_vl"),
    ],
    "windows": ["mistral", "phi3", "gemma3_text", "gemma3"],
    "gemma 4": ["gemma4", "gemma4_experts"],
    "experts": ["qwen3_moe", "mixtral", "granitemoe", "glm4_moe", "qwen3_5_moe_vl"],
    "latent attention": ["deepseek_v3", "glm4_moe_lite"],
    "sinks": ["gpt_oss"],
    "delta rule": [
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "qwen3_next",
        "qwen3_5_vl",
        "qwen3_5_moe_vl",
    ],
    "mamba-2": ["nemotron_h", "nemotron_h_experts", "granite4", "granite4_experts"],
    "quantised checkpoint": [
        *("deepseek_v3-fp8", "ministral3-fp8", "qwen3_vl-fp8", "qwen3_5_moe_vl-fp8"),
        "gpt_oss-mxfp4",
    ],
    "no family": ["gpt2", "phi", "gemma2", "cohere", "olmoe", "lfm2", "mamba", "llava"],
}
_EXPERTS = ("moe", "experts", "mixtral", "deepseek", "gpt_oss", "qwen3_next")

_VLLM = {"sampling.engine": "vllm"}
# A run has at most one feature of each group. Paths and addresses are added in `pair_runs`.
GROUPS = [
    dict.fromkeys(MODELS, {}),  # noqa: RUF024
    {
        **{x: {"algorithm.name": x} for x in ("grpo", "distill", "sft", "dpo", "kto")},
        "training a reward model": {"algorithm.name": "reward_model"},
        "own algorithm": {"algorithm.name": f"{TASKS}:CountingPPO"},
    },
    {"exact": {"exact": True}, "rounded": {"exact": False}},
    {"bfloat16": {"dtype": "bfloat16"}},
    # The layout
    *({axis: {f"layout.{axis}": 2}} for axis in ("dp", "tp", "cp", "pp", "vpp", "ep", "etp")),
    {"distributed optimizer": {"layout.distributed_optimizer": True}},
    {"recompute": {"layout.recompute": True}},
    {"small micro-batches": {"layout.max_tokens": 24}},
    {"no trees": {"layout.share_prompts": False, "exact_tree_tokens": 0}},
    # What is trained
    {
        "lora": {"lora.rank": 2},
        "8-bit lora": {"lora.rank": 2, "lora.quantize": 8},
        "4-bit lora": {"lora.rank": 2, "lora.quantize": 4},
        "peft's adapter": {},
    },
    {"images": {}},
    {"trained tower": {"images.train_tower": True}},
    {"expert balance": {"expert_balance_coef": 0.1}},
    # The update. Each preset of PPO is a choice of these.
    {
        **{x: {"algorithm.loss": x} for x in ("gspo", "cispo", "sapo")},
        "dual clip": {"algorithm.dual_clip": 1.5},
        "own loss": {"algorithm.loss": f"{TASKS}:reinforce"},
    },
    {
        **{x: {"algorithm.advantage": x} for x in ("centered", "leave_one_out", "return")},
        "own advantage": {"algorithm.advantage": f"{TASKS}:above_worst"},
        "critic": {"algorithm.advantage": "gae"},
    },
    {"critic's own model": {}},
    {"critic's warm-up": {"algorithm.critic_warmup": 1}},
    {"saved critic": {"algorithm.save_critic": True}},
    {f"{x} average": {"algorithm.average": x} for x in ("token", "sample", "prompt", "constant")},
    {"whitening": {"algorithm.whiten": True}},
    {
        "kl loss": {"algorithm.kl_coef": 0.1},
        "kl in reward": {"algorithm.kl_coef": 0.1, "algorithm.kl_in_reward": True},
    },
    {"reference model": {}},
    {"entropy bonus": {"algorithm.entropy_coef": 0.01}},
    {"masked correction": {"algorithm.correction": "mask", "algorithm.correction_high": 8.0}},
    {"mini-batches": {"algorithm.epochs": 2, "algorithm.mini_batches": 2}},
    {"decay": {"optimizer.weight_decay": 0.1, "optimizer.warmup_steps": 2}},
    # Episodes
    {
        "environment": {"data.env": f"{TASKS}:Game"},
        "tools": {"data.tools": str(TASKS)},
        "mcp tools": {"data.tools": [sys.executable, str(TASKS.with_name("pair_mcp.py"))]},
        "parallel agent": {"data.agent": f"{TASKS}:ask_at_once"},
        "sequential agent": {"data.agent": f"{TASKS}:ask_in_turn", "data.sequential_agent": True},
        "agent command": {
            "data.agent_command": [sys.executable, "-IS", str(TASKS.with_name("pair_command.py"))]
        },
    },
    {"several sources": {}},
    {"reward model": {}},
    {"lag": {"sampling.lag": 1}},
    {"partial rollouts": {"sampling.round_tokens": 3}},
    {"dynamic sampling": {"sampling.dynamic": True}},
    {"skip_solved": {"data.skip_solved": True, "data.shuffle": False, "sampling.group_size": 4}},
    {
        "overlong penalty": {"sampling.overlong_tokens": 2},
        # With shorter answers, an episode of two turns would seldom escape the mask.
        "masked truncation": {"sampling.mask_truncated": True, "sampling.max_new_tokens": 8},
    },
    # Drawing
    {"top-p": {"sampling.top_p": 0.98, "sampling.top_k": 20, "temperature": 1.2}},
    {"stop strings": {"sampling.stop": ["aaab", "ba"]}},
    {
        "speculation": {"sampling.speculate": True, "sampling.max_new_tokens": 16},
        "small batch": {"sampling.batch_size": 2},
        "own generator": {},
        "servers": _VLLM,
        "sglang": {"sampling.engine": "sglang"},
        "streamed weights": _VLLM | {"sampling.stream_weights": True},
        # The run starts these itself, and offloads its networks while they draw.
        "shared devices": _VLLM | {"sampling.servers": 1, "sampling.share_devices": True},
    },
    # The run
    {"evaluation": {}, "keep_best": {"keep_best": 1}},
    {"kept rollouts": {"save_rollouts": True}},
    {"resume": {}},
    {"replay": {}},
]
SETTINGS = {feature: settings for group in GROUPS for feature, settings in group.items()}
REQUIRED_GROUPS = GROUPS[:3]
ALGORITHMS = set(GROUPS[1])


def group_of(feature):
    return next(set(group) for group in GROUPS if feature in group)


FROM_FILES = {"sft", "dpo", "kto", "training a reward model"}
SERVERS = {"servers", "sglang", "streamed weights", "shared devices"}
# An algorithm that learns from a file ignores these.
OF_SAMPLING = {
    *("reward model", "lag", "partial rollouts", "masked truncation", "top-p", "stop strings"),
    *group_of("environment"),
    *group_of("speculation") - {"own generator"},
}
# With these a run need not repeat, and only its update is compared.
UNREPEATABLE = {"rounded", "no family", "trained tower", *SERVERS}

# These start a run's ranks, so their runs cannot share a job. See `with_each_launcher`.
LAUNCHERS = ("restart", "ray")

# A run with all the features on the left gets the one on the right, unless it has one of its group.
IMPLIED = [
    ({"trained tower"}, "images"),
    ({"trained tower"}, "rounded"),
    ({"no family"}, "rounded"),
    ({"vpp"}, "pp"),
    ({"etp"}, "tp"),
    ({"distributed optimizer"}, "dp"),
    ({"critic's own model"}, "critic"),
    ({"critic's warm-up"}, "critic"),
    ({"saved critic"}, "critic"),
    ({"reference model", "grpo"}, "kl loss"),
    ({"reference model", "own algorithm"}, "kl loss"),
    ({"quantised checkpoint", "servers"}, "lora"),
    ({"quantised checkpoint", "sglang"}, "lora"),
    ({"quantised checkpoint", "shared devices"}, "lora"),
]

_NEED_EXPERTS = {"ep", "etp", "expert balance"}
_NEED_CRITIC = {"critic's own model", "critic's warm-up", "saved critic"}
_QUANTIZE = {"8-bit lora", "4-bit lora"}
_ADVANTAGES = {"whitening", *group_of("critic"), *group_of("kl loss")}
_POLICY_LOSS = {"entropy bonus", "masked correction", *group_of("gspo")}
_TEXT_ONLY = {x for x, families in MODELS.items() if "_vl" not in "".join(families)}
_AGENTS = {"parallel agent", "sequential agent", "agent command"}

# What the message says, and rules of the form: one feature from each of these sets.
REFUSALS = {
    "has no use for": [
        ({"distill", *FROM_FILES}, _ADVANTAGES),
        (FROM_FILES, {"own generator", *_POLICY_LOSS}),
        (FROM_FILES - {"sft"}, group_of("token average")),
    ],
    "works on rewards, which": [
        ({"distill", *FROM_FILES}, {"dynamic sampling", "skip_solved", "overlong penalty"})
    ],
    "keep_best ranks checkpoints by their held-out reward": [(FROM_FILES, {"keep_best"})],
    "needs a critic": [(_NEED_CRITIC, group_of("critic") - {"critic"})],
    "the model has no experts": [(_NEED_EXPERTS, {"dense layers", "windows"})],
    "needs a family": [
        ({"no family"}, {"exact", "tp", "cp", "pp", "vpp", *_NEED_EXPERTS, *_QUANTIZE}),
        ({"no family"}, {"saved critic", "training a reward model"}),
    ],
    "the model takes only text": [({"images"}, _TEXT_ONLY)],
    "images cannot go to servers": [({"images"}, SERVERS)],
    "a reward model reads only text": [({"images"}, {"reward model", "training a reward model"})],
    "images.train_tower cannot be exact": [({"trained tower"}, {"exact"})],
    "images.train_tower cannot go with LoRA": [({"trained tower"}, group_of("lora"))],
    "data.reward_model scores one conversation": [({"reward model"}, _AGENTS)],
    "servers that hold it can take an adapter alone": [
        ({"quantised checkpoint"}, {"streamed weights"}),
        ({"quantised checkpoint"}, SERVERS, _QUANTIZE),
    ],
}
# What no draw makes, such as two of one group: the message, a command, features and more settings.
OTHER_REFUSALS = [
    ("set env or tools, not both", "train", {"environment"}, SETTINGS["tools"]),
    ("an agent runs its own tools", "train", {"parallel agent"}, SETTINGS["tools"]),
    ("dual_clip belongs to loss", "train", {"gspo"}, SETTINGS["dual clip"]),
    ("on servers top_p needs a top_k too", "train", {"servers"}, {"sampling.top_p": 0.9}),
    ("cannot go with share_devices", "train", {"shared devices"}, SETTINGS["streamed weights"]),
    ("verify compares whole runs", "verify", {"servers"}, {}),
    ("needs a family", "estimate --devices 1 --memory 8", {"no family"}, {}),
]
_RULES = [(message, rule) for message, rules in REFUSALS.items() for rule in rules]


def refusals(case):
    """The messages that a run with these features may be refused with."""
    return {message for message, rule in _RULES if not any(map(case.isdisjoint, rule))}


def has_experts(family):
    return any(part in family for part in _EXPERTS)


def families_for(case):
    """Those of the case's mechanism that have what its other features need."""
    families = next(MODELS[model] for model in MODELS if model in case)
    if case & _NEED_EXPERTS:
        families = list(filter(has_experts, families))
    if "images" in case:
        families = [family for family in families if "_vl" in family]
    if "quantised checkpoint" in case and case & SERVERS:  # which hold no adapter for experts
        families = [family for family in families if not has_experts(family)]
    return families
