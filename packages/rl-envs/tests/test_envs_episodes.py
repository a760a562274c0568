import asyncio
import math
import queue
import random
import re
import signal
import threading
import time
import tracemalloc
from concurrent.futures import Executor, Future

import numpy as np
import pytest
from envs_models import Script, ids, make_tokenizer, play, row

from rl_envs import Answer, Chat, InputError, Runner, Task, summarize


class Guess:
    def __init__(self, label):
        self.secret = label

    async def step(self, response):
        return ("", 1.0, True) if response == self.secret else ("Wrong", -0.25, False)


def script(*replies):
    return Script(make_tokenizer(), *(replies or ["a"]))


def stepping(step, *, is_async=False, closed=None):
    class Plain:
        def step(self, response):
            return step()

        def close(self):
            if closed is not None:
                closed.append(True)

    class Async(Plain):
        async def step(self, response):
            await asyncio.sleep(0)
            result = step()
            return await result if asyncio.iscoroutine(result) else result

    return Task(env=Async if is_async else Plain)


def test_the_reward_is_the_sum_over_turns_and_any_other_that_is_named():
    [episode] = play(Task(env=Guess), script("1", "2", "4"))
    assert (episode.reward, episode.turns, episode.ended) == (0.5, 3, "done")
    assert [m["content"] for m in episode.messages] == ["2+2?", "1", "Wrong", "2", "Wrong", "4"]

    def verls(solution_str, extra_info):
        return 10 * int(solution_str) + extra_info["num_turns"]

    def talk(conversation):
        return len(conversation)

    [episode] = play(Task([verls, talk], env=Guess), script("1", "4"))
    assert (episode.rewards, episode.reward) == ({"env": 0.75, "verls": 44, "talk": 4}, 48.75)


def test_why_episodes_end():
    def ended(observation, **options):
        [episode] = play(stepping(lambda: (observation, 1, False)), model := script(), **options)
        assert episode.reward == episode.turns
        assert episode.segments[0].loss_mask[-1] == 1
        assert all(0 < limit <= 60 - len(tokens) for tokens, _, limit in model.asked)
        return episode.ended, episode.turns, summarize([episode])[f"ended/{episode.ended}"]

    small = {"chat": {"max_length": 60}, "max_new_tokens": 20}
    assert ended("x", max_turns=2, **small) == ("max_turns", 2, 1)
    assert ended("x", **small) == ("context_full", 4, 1)
    assert ended("x" * 50, **small) == ended("x" * 10**7, **small) == ("long_observation", 1, 1)


def test_reset_opens_and_a_plain_environment_keeps_to_one_thread():
    threads = []

    class Env:
        def __init__(self, level):
            self.level = level
            threads.append(threading.get_ident())

        def reset(self):
            threads.append(threading.get_ident())
            return [{"role": "system", "content": f"{self.level}<|im_end|>"}]

        def step(self, response):
            threads.append(threading.get_ident())
            return None, None, True

        def close(self):
            threads.append(threading.get_ident())

    [episode] = play(Task(env=Env), model := script(), row(Level=3))
    assert model.contexts == ["<|im_start|>system\n3<|im_end|><|im_end|>\n<|im_start|>assistant\n"]
    assert model.asked[0][0].count(model.tokenizer.eos_token_id) == 1
    assert threads == [threads[0]] * 4 != [threading.get_ident()] * 4
    assert episode.reward is None
    with pytest.raises(InputError, match=r"p\.jsonl:12: the environment needs 'level'"):
        Task(env=Env).check([row()])


def test_episodes_depend_on_their_seeds_and_not_on_timing():
    tokenizer, seeds = make_tokenizer(), []

    class Dice:
        def __init__(self, seed, group_seed):
            self.rng, self.shared = random.Random(seed), group_seed

        def step(self, response):
            time.sleep(random.random() / 200)
            return f"{self.shared}", self.rng.random(), self.rng.random() < 0.3

    async def generate(tokens, seed, limit):
        seeds.append(seed)
        await asyncio.sleep(random.random() / 200)
        return Answer(ids(tokenizer, str(seed % 1000)))

    async def run(counts, **options):
        runner = Runner(Task(env=Dice), Chat(tokenizer, max_length=999), **options)
        groups = (runner.play(row(), generate, count=count, group_size=4) for count in counts)
        return await asyncio.gather(*groups)

    groups = asyncio.run(run([0, 1, 2]))
    assert len(set(seeds)) == len(seeds) > 12
    assert len({episode.reward for group in groups for episode in group}) == 12
    assert [len({one.messages[2]["content"] for one in group}) for group in groups] == [1, 1, 1]
    assert asyncio.run(run([2, 1], concurrency=2)) == groups[:0:-1]
    assert asyncio.run(run([0], seed=1)) != groups[:1]


def test_a_slow_step_holds_up_no_other_and_the_limit_holds():
    def most_at_once(together, **options):
        barrier, live, seen = threading.Barrier(together, timeout=20), [], []

        def step():
            live.append(1)
            barrier.wait()
            seen.append(len(live))
            barrier.wait()
            live.pop()
            return "", 1, True

        play(stepping(step), script(), group_size=48, **options)
        return max(seen)

    assert (most_at_once(48), most_at_once(4, concurrency=4)) == (48, 4)


def test_async_rewards_overlap_and_share_a_semaphore_over_steps():
    gate, live, seen = asyncio.Semaphore(3), [], []

    async def judge(response):
        async with gate:
            live.append(1)
            await asyncio.sleep(0.001)
            seen.append(len(live))
            return live.pop()

    async def two_steps():
        model = script()
        runner = Runner(Task(judge), Chat(model.tokenizer, max_length=999))
        return [await runner.play(row(), model, count=step, group_size=6) for step in (0, 1)]

    assert [[one.reward for one in group] for group in asyncio.run(two_steps())] == [[1] * 6] * 2
    assert max(seen) == 3


def with_an_alarm(response):
    previous = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(20)
    except ZeroDivisionError:
        return 1
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_plain_reward_has_the_main_thread_wherever_the_loop_is():
    assert play(Task(with_an_alarm), script())[0].reward == 1
    jobs, episodes = queue.SimpleQueue(), []

    class MainThread(Executor):
        def submit(self, function, *arguments):
            jobs.put((future := Future(), function, arguments))
            return future

    async def needs_no_main_thread(response):
        return 0

    def sample():
        task = Task([needs_no_main_thread, with_an_alarm])
        episodes.extend(play(task, script(), main_thread=MainThread()))

    (thread := threading.Thread(target=sample, daemon=True)).start()
    future, function, arguments = jobs.get(timeout=20)
    future.set_result(function(*arguments))
    thread.join(20)
    assert episodes[0].reward == 1


def stubborn():
    try:
        time.sleep(20)
    except BaseException:
        return 1


async def cancelled():
    raise asyncio.CancelledError


async def own_timeout():
    raise TimeoutError("mine")


LATE = r"did not return within 0\.1 s"
STEP_FAULTS = {
    "two values": (
        lambda: ("a", 1),
        False,
        r"returned \('a', 1\), not \(observation, reward, done",
    ),
    "swapped": (lambda: (1.0, "a", True), False, "returned 'a', not a finite number"),
    "nan": (lambda: ("a", math.nan, True), True, "not a finite number"),
    "done": (lambda: ("a", True, 0.5), False, "0.5 for done"),
    "observation": (lambda: ({"a": 1}, 0, False), False, "not text, an image or a list of"),
    "message": (lambda: ([{"role": "env", "content": "a"}], 0, False), False, "the role 'env'"),
    "raises": (lambda: {}["k"], False, r"raised KeyError: 'k' \(test_envs_episodes\.py:\d+\)"),
    "exits": (lambda: exit(0), True, "raised SystemExit"),
    "is cancelled": (cancelled, True, "raised CancelledError"),
    "own time-out": (own_timeout, True, "raised TimeoutError: mine"),
    "hangs": (lambda: time.sleep(3), False, LATE),
    "awaits for ever": (lambda: asyncio.sleep(20), True, LATE),
    "blocks the loop": (lambda: time.sleep(20), True, LATE),
}


@pytest.mark.parametrize("fault", STEP_FAULTS)
def test_a_bad_step_is_named_or_skipped_and_still_closed(fault):
    step, is_async, cause = STEP_FAULTS[fault]
    closed, limit = [], {"timeout": 0.1 if cause == LATE else 20}

    def task():
        steps = iter([lambda: ("a", 1, False), step])
        return stepping(lambda: next(steps)(), is_async=is_async, closed=closed)

    with pytest.raises(
        InputError, match=rf"^p\.jsonl:12: turn 2: the environment's step .*{cause}"
    ):
        play(task(), script(), **limit)
    [episode] = play(task(), script(), on_error="skip", **limit)
    assert (episode.reward, episode.ended, episode.timed_out) == (None, "error", cause == LATE)
    assert re.search(cause, episode.error)
    assert len(closed) == 2


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: time.sleep(20), LATE),
        (lambda: re.match("(a+)+b", "a" * 40), LATE),
        (lambda: asyncio.sleep(20), LATE),
        (stubborn, LATE),
    ],
)
def test_a_bad_reward_is_named_or_leaves_out_its_own_episode(fail, cause):
    task = Task(lambda response: fail() if response == "b" else 1)
    options = {"group_size": 3, "timeout": 0.1 if cause == LATE else 20}
    with pytest.raises(InputError, match=rf"^p\.jsonl:12: the reward .*{cause}.*response 'b'"):
        play(task, script(*"abc"), **options)
    episodes = play(task, script(*"abc"), on_error="skip", **options)
    assert [episode.reward for episode in episodes] == [1, None, 1]
    counts = {"errors": 1, "timeouts": cause == LATE, "no_verdict": 0}
    assert counts.items() <= summarize(episodes).items()


def test_time_for_which_another_blocks_the_loop_is_not_held_against_a_call():
    async def patient(response):
        for _ in range(3):
            await asyncio.sleep(0.001)
        return 1

    task = Task([patient, lambda response: time.sleep(0.06) or 0])
    episodes = play(task, script(), group_size=10, timeout=0.5)
    assert [episode.reward for episode in episodes] == [1] * 10


def test_a_fault_closes_every_other_environment():
    made, closed = [], []

    class Env:
        def __init__(self):
            made.append(self)

        async def step(self, response):
            await asyncio.sleep(0.01 if self is made[0] else 20)
            raise ValueError

        async def close(self):
            await asyncio.sleep(0.001)
            closed.append(self)
            raise OSError("and this")

    with pytest.raises(InputError, match="step raised ValueError"):
        play(Task(env=Env), script(), group_size=5)
    assert len(made) == len(set(closed)) == 5


def test_a_generators_fault_is_never_skipped():
    model = script()
    model.replies = ()
    with pytest.raises(ZeroDivisionError):
        play(Task(env=Guess), model, on_error="skip")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "game.py:Gues"}, "did you mean 'Guess'"),
        ({"env": "game.py"}, "file.py:Class"),
        ({"env": "game.py:Idle"}, "no method step"),
        ({"env": "game.py:Guess", "tools": "game.py"}, "not both"),
        ({"tools": "game.py"}, "no public function"),
        ({"tools": "none.py"}, "No such file"),
        ({"reward": []}, "there is no reward"),
    ],
)
def test_a_bad_task_is_refused_on_loading(code, options, message):
    folder = code(game="class Idle: ...\nclass Guess:\n    def step(self, response): ...\n")
    with pytest.raises(InputError, match=message):
        Task(**options, base=folder)


def answering(**fields):
    """Each field is made from the context, for an answer of one token."""
    tokenizer = make_tokenizer()

    async def generate(tokens, seed, limit):
        return Answer(ids(tokenizer, "a"), **{name: make(tokens) for name, make in fields.items()})

    generate.tokenizer = tokenizer
    return generate


def test_a_token_keeps_the_routing_of_the_turn_that_first_read_it():
    generate = answering(routed_experts=lambda context: np.full((len(context), 2, 1), len(context)))
    [episode] = play(Task(env=Guess), generate, max_turns=3)
    [segment] = episode.segments
    starts = [start for start, _ in segment.answers]
    expected = [next(at for at in starts if row < at) for row in range(len(segment.tokens) - 1)]
    assert len(starts) == 3
    assert segment.routed_experts.tolist() == [[[turn], [turn]] for turn in expected]
    assert play(Task(env=Guess), answering())[0].segments[0].routed_experts is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"routed_experts": lambda _: np.zeros((1, 2, 1), int)}, "1 rows of routed_experts"),
        ({"log_probs": lambda _: [math.nan]}, "its token 1 the log-probability nan"),
    ],
)
def test_a_samplers_fault_is_named_with_its_turn(fields, message):
    with pytest.raises(InputError, match=f"turn 1: the sampler gave {message}"):
        play(Task(env=Guess), answering(**fields))


def test_a_prompts_length_is_told_even_if_it_does_not_fit():
    runner = Runner(Task("exact"), Chat(make_tokenizer(), max_length=8, chat_template=False))
    assert runner.length(row(content="a" * 50)) == len(ids(make_tokenizer(), "a" * 50))


@pytest.mark.parametrize("case", ["too long", "done", "last turn", "opening"])
def test_an_observation_that_the_model_never_saw_is_cut_short_and_let_go(case):
    class Env:
        def step(self, response):
            return f"first{'x' * 10**7}last", 1, case == "done"

    if case == "opening":
        Env.reset = lambda self: self.step("")[0]
    model = script()
    play(Task(env=Guess), model)  # So that imports and caches are not counted below.
    before = set(threading.enumerate())
    tracemalloc.start()
    try:
        [episode] = play(Task(env=Env), model, max_turns=1 if case == "last turn" else 2)
        for thread in set(threading.enumerate()) - before:  # The environment's is just ending.
            thread.join(20)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    text = episode.messages[-1]["content"]
    assert re.fullmatch(
        r"firstx{9995}\[\.\.\. 9,980,009 characters left out \.\.\.\]x{9996}last", text
    )
    assert held < 10**6
