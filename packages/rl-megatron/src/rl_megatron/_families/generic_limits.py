"""What a model without a family cannot do."""

from rl_megatron._config import TrainerConfig
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec

FAMILY_DOCS = "docs/families.md says how to describe one"
LIMITS = (
    "%s has no family, so it runs on transformers' own layers, without --tp, --cp, --pp, --ep, "
    f"prefix trees or --exact. A family brings those; {FAMILY_DOCS}."
)


def check_generic(spec: ModelSpec, config: TrainerConfig) -> None:
    """For any model of a run. One that is frozen beside a mixture ignores `ep`."""
    layout = config.layout
    wanted = [
        f"--{x} {size}" for x in ("tp", "cp", "pp", "vpp") if (size := getattr(layout, x)) > 1
    ]
    if wanted := wanted + ["--exact"] * config.exact:
        raise needs_family(spec, wanted[0])


def check_generic_policy(spec: ModelSpec, config: TrainerConfig, *, scorer: bool) -> None:
    for is_wanted, what in (
        (config.layout.ep > 1, f"--ep {config.layout.ep}"),
        (config.expert_balance_coef, "expert_balance_coef"),
        (config.algorithm.save_critic, "algorithm.save_critic"),
        (scorer, "training a reward model"),
    ):
        if is_wanted:
            raise needs_family(spec, what)


def needs_family(spec: ModelSpec, what: str) -> InputError:
    return InputError(
        f"{what} needs a family, and {spec.family.architecture} has none: it runs on "
        f"transformers' own layers; {FAMILY_DOCS}"
    )
