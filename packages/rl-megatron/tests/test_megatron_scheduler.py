"""The scheduler, on a toy model whose every token depends on all that its caches hold.

A wrong page, state, position or kept draft changes the answer, which is also worked out plainly.
"""

import random
import weakref
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rl_megatron import Request
from rl_megatron._generate.answers import PackedIds, PendingAnswer
from rl_megatron._generate.drafts import Drafter
from rl_megatron._generate.endings import Endings
from rl_megatron._generate.pages import PAGE
from rl_megatron._generate.prompts import PromptInput
from rl_megatron._generate.rules import RequestRules, ends_with_stop
from rl_megatron._generate.scheduler import Scheduler
from rl_megatron._generate.step import CacheSize, Draws

VOCAB, END, PLACEHOLDER = 40, 0, 39
LETTERS = SimpleNamespace(decode=lambda ids, **_: "".join(chr(ord("A") + at) for at in ids))


def toy_rules(tokenizer=LETTERS):
    rules = object.__new__(RequestRules)
    vars(rules).update(ends=frozenset({END}), _tokenizer=tokenizer, vocab_size=300)
    return rules


def absorb(digest, key, position):
    return hash((digest, key, position))


def choose(digest, last, seed, position, noise):
    """Mostly the id after the last, so that drafts are often right, and a log-probability."""
    rng = random.Random(hash((digest, seed, position)))
    token = rng.randrange(PLACEHOLDER) if rng.random() < noise else 1 + last % (PLACEHOLDER - 1)
    return token, -rng.randrange(1 << 20) / 1024


class ToyModel:
    def __init__(self, size, noise, has_head=False):
        self.slots = np.zeros((size.pages, PAGE, 2), np.int64)
        self.states = [None] * size.states
        self.noise = noise
        self.has_head = has_head
        self.rows = 0

    def run(self, step):
        self.rows += len(step.tokens)
        self.slots[step.page_copies[:, 1]] = self.slots[step.page_copies[:, 0]]
        keys = step.tokens.copy()
        for media, first, count, row in step.media:
            assert set(step.tokens[row : row + count][media[first : first + count] < 0]) <= {39}
            keys[row : row + count] = media[first : first + count]
        positions = step.positions if step.positions.ndim == 1 else step.positions.sum(0) // 2
        before = list(self.states)
        written = step.state_to[step.state_to >= 0].tolist()
        assert len(set(written)) == len(written)
        digests = []
        for pages, start, count, source in zip(
            step.page_tables, step.starts, step.counts, step.state_from, strict=True
        ):
            first = len(digests)
            assert source not in set(written) - set(step.state_to[first : first + count])
            digest = 0
            for index in range(start + count):
                slot = self.slots[pages[index // PAGE], index % PAGE]
                if index == start and self.states:
                    assert digest == (before[source] if source >= 0 else 0)
                if index >= start:
                    slot[:] = keys[len(digests)], positions[len(digests)]
                digest = absorb(digest, *slot.tolist())
                if index >= start:
                    if (target := step.state_to[len(digests)]) >= 0:
                        self.states[target] = digest
                    digests.append(digest)
        drawn = [
            choose(digests[row], int(step.tokens[row]), int(seed), int(position), self.noise)
            for row, seed, position in zip(
                step.draw_rows, step.seeds, step.draw_positions, strict=True
            )
        ]
        tokens = np.array([token for token, _ in drawn], np.int64)
        guesses = 1 + (tokens[:, None] + np.arange(3)) % (PLACEHOLDER - 1)
        draws = Draws(
            tokens,
            np.array([log_prob for _, log_prob in drawn], np.float32),
            np.arange(len(drawn) + 1) * 2,
            np.stack([tokens, step.draw_positions], 1).ravel(),
            guesses if self.has_head else None,
        )
        return Draws.unpacked(draws.packed())


def plain_answer(answer, noise):
    request, prompt = answer.request, answer.prompt
    positions = range(len(request.prompt))
    following = len(positions)
    if prompt.positions is not None:
        positions = (prompt.positions.sum(0) // 2).tolist()
        following = int(prompt.positions.max()) + 1
    digest = 0
    for key, position in zip(prompt.keys.tolist(), positions, strict=True):
        digest = absorb(digest, key, position)
    tokens, log_probs, kept, reason = list(request.prompt), [], [], None
    while reason is None:
        token, log_prob = choose(digest, tokens[-1], answer.seed, len(tokens), noise)
        digest = absorb(digest, token, following + len(log_probs))
        kept.append([token, len(tokens)])
        tokens.append(token)
        log_probs.append(log_prob)
        reason = toy_rules().stop_reason(request, tokens)
    return tokens[len(request.prompt) :], log_probs, kept, reason


def answers_to(keys, seeds, limit, stop=()):
    """A negative key is an image's token. All of those share one position on the first axis."""
    keys = np.array(keys, np.int64)
    request = Request(np.where(keys < 0, PLACEHOLDER, keys).tolist(), seeds, limit, 1, 1, stop=stop)
    prompt = PromptInput(keys)
    if (keys < 0).any():
        along = (keys >= 0).cumsum() - 1
        prompt = PromptInput(keys, np.stack([along, along + 2 * (keys < 0)]), keys)
        # As with a real Input, the text that follows must lie past the image on both axes.
        prompt.positions[:, np.flatnonzero(keys < 0)[-1] + 1 :] += 2
    return [PendingAnswer((0, seed), request, prompt, seed, []) for seed in seeds]


class Rig:
    def __init__(self, size, answers=8, tokens=512, overlap=1, noise=0.1, drafts=False, head=False):
        self.model = ToyModel(size, noise, head)
        self.counts = Counter()
        self.overlap = overlap
        self.under_way = deque()
        drafter = Drafter(lambda rows: 12 + rows) if drafts else None
        endings = Endings(toy_rules(), LETTERS)
        self.scheduler = Scheduler(size, answers, tokens, endings, drafter, self.counts, overlap)

    def step(self):
        """Returns the answers that ended, which it has checked."""
        scheduled = self.scheduler.next_step()
        self.counts["steps"] += 1
        self.under_way.append((scheduled, self.model.run(scheduled.step)))
        if len(self.under_way) < self.overlap:
            return []
        ended = self.scheduler.finish(*self.under_way.popleft())
        for one, reason in ended:
            kept = PackedIds(one.kept_ids)
            assert [kept[0], *kept[1:]] == list(kept)
            found = one.tokens.tolist(), one.log_probs.tolist(), list(kept), reason
            assert found == plain_answer(one, self.model.noise)
        return [one for one, _ in ended]

    def complete(self, answers):
        """Returns how many rows they took, beside one for each drawn token."""
        before = self.model.rows
        for answer in answers:
            self.scheduler.add(answer)
        left = len(answers)
        while left:
            left -= len(self.step())
        return self.model.rows - before - sum(len(answer.tokens) for answer in answers)


def counting(length, start=0):
    return [1 + (start + at) % (PLACEHOLDER - 1) for at in range(length)]


@pytest.mark.parametrize("seed", range(48))
def test_any_mix_of_requests_gets_the_plain_answers_and_leaves_the_cache_free(seed):
    rng = random.Random(seed)
    size = CacheSize(rng.choice([9, 14, 200]), rng.choice([0, 0, 2, 5, 40]))
    options = rng.choice([1, 3, 12]), rng.choice([5, 40, 512]), rng.choice([1, 2, 3])
    rig = Rig(size, *options, rng.choice([0.05, 0.3]), drafts=seed % 4 > 0, head=seed % 4 == 3)
    histories = [counting(45), [*counting(20), *[-7] * 9, 5, 6], [*counting(20), *[-8] * 9, 5, 6]]
    pending = set()
    for step in range(5000):
        if step < 60 and rng.random() < 0.2:
            history = rng.choice(histories)
            keys = history[: rng.choice([1, 16, 33, 100, 100, 100])] + counting(rng.randrange(4), 9)
            seeds = [rng.randrange(4) for _ in range(rng.randint(1, 4))]
            new = answers_to(keys, seeds, rng.randint(1, 40), rng.choice([(), ("FGH", "C[")]))
            pending.update(new)
            for answer in new:
                rig.scheduler.add(answer)
            unwanted = new[-1]
        if pending and rng.random() < 0.03 and unwanted in pending:
            pending.remove(unwanted)
            rig.scheduler.give_up(unwanted)
        for answer in rig.step():
            pending.discard(answer)
            histories.append(answer.keys().tolist())
        if step > 60 and not pending:
            break
    assert not pending
    for _ in range(2 * rig.overlap):
        rig.step()
    cache = rig.scheduler._cache
    assert (cache.pages.available, cache.states.available) == size


@pytest.mark.parametrize("states", [0, 24])
@pytest.mark.parametrize("overlap", [1, 2])
def test_a_group_s_prompt_and_an_earlier_turn_are_computed_once(states, overlap):
    rig = Rig(CacheSize(100, states), tokens=20, overlap=overlap)
    first = answers_to(counting(70), range(6), 25)
    assert rig.complete(first) == 69
    assert rig.complete(answers_to([*first[2].keys(), 3, 3, 3], [0], 5)) == 3


def test_with_states_a_system_prompt_is_computed_twice_and_no_more():
    rig = Rig(CacheSize(100, 24))
    questions = [answers_to([*counting(50), 20 + at, 3, 3], [0], 4)[0] for at in range(8)]
    assert rig.complete(questions) == 2 * 50 + 8 * 2


def test_prompts_with_other_images_share_nothing_after_them():
    rig = Rig(CacheSize(100))
    prompts = [[*counting(20), *[image] * 9, *counting(30)] for image in (-7, -8, -7)]
    assert [rig.complete(answers_to(keys, [0], 4)) for keys in prompts] == [58, 38, 0]


def test_the_steps_that_are_under_way_at_once_share_the_answers_evenly():
    rig = Rig(CacheSize(100), answers=12, overlap=3, noise=0)
    for at in range(6):
        for answer in answers_to(counting(5, at), [0, 1], 30):
            rig.scheduler.add(answer)
    for _ in range(12):
        rig.step()
    for _ in range(6):
        rig.step()
        first, second = (set(scheduled.lanes) for scheduled, _ in rig.under_way)
        assert (len(first), len(second), len(first | second)) == (4, 4, 8)


@pytest.mark.parametrize("states", [0, 24])
@pytest.mark.parametrize(("prompt", "has_head"), [(60, False), (2, True)], ids=["copy", "head"])
def test_drafts_save_steps(states, prompt, has_head):
    rig = Rig(CacheSize(100, states), noise=0, drafts=True, head=has_head)
    rig.complete(answers_to(counting(prompt), range(4), 36))
    assert rig.counts["steps"] <= 16
    assert rig.counts["kept"] == rig.counts["drafted"] > 0


def test_an_answer_drafts_from_one_of_its_group_that_has_ended():
    rig = Rig(CacheSize(100), answers=1, noise=0, drafts=True)
    rig.complete(answers_to([1], range(2), 36))
    assert rig.counts["steps"] <= 36 + 14


def test_drafts_stop_where_few_are_kept():
    rig = Rig(CacheSize(200), noise=1, drafts=True)
    rng = random.Random(0)
    prompt = [rng.randrange(1, PLACEHOLDER) for _ in range(300)]
    answers = answers_to(prompt, range(24), 40)
    assert rig.complete(answers) - 299 < 0.01 * sum(len(answer.tokens) for answer in answers)


def test_the_drafter_forgets_old_answers_to_a_prompt_that_always_has_one_more():
    drafter = Drafter(float)
    (last,) = answers_to([1], [0], 4)
    drafter.add(last)
    first = weakref.ref(last)
    for _ in range(1100):
        (answer,) = answers_to([1], [0], 4)
        drafter.add(answer)
        drafter.remove(last)
        last = answer
    assert first() is None
    drafter.remove(last)
    assert not drafter._groups


def byte_level():
    pieces = [*pre_tokenizers.ByteLevel.alphabet(), "ab", "Ġa", "bĠ", "Ã©", "ĊĊ", "©a", "cab"]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, [*"abcĠĊÃ©", *pieces[256:]]


def sentence_piece():
    pieces = ["<0x0A>", "<0xC3>", "<0xA9>", "▁", "▁a", "a", "b", "ab", "▁b", "c", "cab", "é"]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer, pieces


def word_piece():
    pieces = ["a", "b", "##a", "##b", "c", "é"]
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, pieces


@pytest.mark.parametrize("make", [byte_level, sentence_piece, word_piece])
def test_no_token_that_completes_a_stop_string_is_passed_over(make):
    inner, pieces = make()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)
    endings = Endings(toy_rules(tokenizer), tokenizer)
    ids = [inner.token_to_id(piece) for piece in pieces]
    rng = random.Random(0)
    found = 0
    for stop in ["ab", " a", "b ", "b a", "aé", "ca", "c c", "\n", "\na"] * 40:
        tokens = rng.choices(ids, k=12)
        ends = (at for at in range(12) if ends_with_stop(tokenizer, [stop], tokens, 0, at + 1))
        if (at := next(ends, None)) is not None:
            assert endings.may_complete([stop], np.array(tokens))[at], (stop, tokens[: at + 1])
            found += 1
    assert found > 60
    assert not endings.may_complete(["ab"], np.array([inner.token_to_id("c")]))
