"""Whether one model can score another's tokens."""

from rl_megatron._errors import InputError, shown
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tokenizer import load_tokenizer


def check_vocabulary(policy: ModelSpec, other: ModelSpec, role: str) -> None:
    """Refuse a "teacher" or a "reference" for which an id means another token."""
    ours, theirs = load_tokenizer(policy), load_tokenizer(other)
    # Sizes of a family pad their embeddings unequally, which a teacher may do if the tokenizers
    # agree. A reference must normalise over the same ids as the policy.
    must_be_equal = ours is None or theirs is None or role == "reference"
    if must_be_equal and other.vocab_size != policy.vocab_size:
        raise InputError(
            f"{role}_model has {other.vocab_size} token ids and the policy has "
            f"{policy.vocab_size}; they must share a vocabulary"
        )
    if ours is None or theirs is None:
        return
    own, others = ({at: token for token, at in each.get_vocab().items()} for each in (ours, theirs))
    for at in sorted(own):
        found = others.get(at) if at < other.vocab_size else None
        if found != own[at] and at < policy.vocab_size:
            raise InputError(
                f"{role}_model has another vocabulary: id {at} is {shown(own[at])} for the "
                f"policy, and {'missing' if found is None else shown(found)} for the {role}"
            )
