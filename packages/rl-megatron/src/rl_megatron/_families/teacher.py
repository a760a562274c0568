"""Whether one model can score another's tokens."""

from rl_megatron._errors import InputError, shown
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tokenizer import load_tokenizer


def check_teacher(policy: ModelSpec, teacher: ModelSpec) -> None:
    """The tokenizers decide, if both have one: sizes of a family pad their embeddings unequally."""
    ours, theirs = load_tokenizer(policy), load_tokenizer(teacher)
    if ours is None or theirs is None:
        if teacher.vocab_size != policy.vocab_size:
            raise InputError(
                f"teacher_model has {teacher.vocab_size} token ids and the policy has "
                f"{policy.vocab_size}; they must share a vocabulary"
            )
        return
    own, other = ({at: token for token, at in each.get_vocab().items()} for each in (ours, theirs))
    for at in sorted(own):
        found = other.get(at) if at < teacher.vocab_size else None
        if found != own[at] and at < policy.vocab_size:
            raise InputError(
                f"teacher_model has another vocabulary: id {at} is {shown(own[at])} for the "
                f"policy, and {'missing' if found is None else shown(found)} for the teacher"
            )
