"""`report`: what goes on the page, and the page itself in a real browser."""

import base64
import html
import http.server
import json
import random
import re
import shutil
import sys
import threading
import zlib
from pathlib import Path

import pytest
import tomli_w

from rl_megatron import Data, InputError, RunConfig
from rl_megatron._commands import report
from rl_megatron._commands.report import write_report
from rl_megatron._commands.report.records import group_record, reply_parts
from rl_megatron._config.files import dump_config
from rl_megatron._logs.console import Console
from rl_megatron._logs.loggers import JsonLines, json_lines
from rl_megatron.cli import main

BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
CALL = '<tool_call>{"name": "look", "arguments": {"box": 1}}</tool_call>'


def write_run(folder, metrics, samples=(), held_out=(), **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "resolved.toml").write_text(tomli_w.dumps({"model": "m"} | settings))
    for name, rows in {"metrics": metrics, "samples": samples, "eval_samples": held_out}.items():
        if rows:
            (folder / f"{name}.jsonl").write_text(json_lines(rows), encoding="utf-8")
    return folder


def steps(count, **more):
    return [{"step": step, "reward": step / count} | more for step in range(1, count + 1)]


def episode(step, group, response, reward=0.0, **more):
    row = {"step": step, "group_index": group, "prompt": f"question {group}"}
    return row | {"response": response, "reward": reward} | more


def stored(page, name):
    """The records in a page, and its note on them."""
    note, data = re.search(f'id="data-{name}" data-note="(.*?)">(.*?)<', page.read_text()).groups()
    text = zlib.decompress(base64.b64decode(data), -15).decode()
    return [json.loads(line) for line in text.split("\n")[:-1]], html.unescape(note)


def last_text(record):
    return record["messages"][-1]["parts"][-1][1]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pages" / "report.html"


@pytest.mark.parametrize(
    "parts",
    [
        [("text", "only 2 < 3")],
        [("reasoning", "<think>a</think>"), ("text", "\nb "), ("call", CALL), ("call", CALL)],
        [("reasoning", f"the template opened it {CALL}</think>"), ("text", "b")],
        [("reasoning", f"<think>cut off {CALL}")],
        [("call", '<tool_call>{"a": "</think>"}</tool_call>'), ("text", "b")],
        [("text", "a"), ("call", '[TOOL_CALLS][{"name": "look"}]')],
    ],
)
def test_a_reply_is_cut_into_parts_and_loses_nothing(parts):
    assert reply_parts("".join(text for _, text in parts)) == parts


def test_a_group_shows_its_worked_examples_once_and_each_first_turn_apart():
    texts = ("user", "1+1?"), ("assistant", "2"), ("user", "2+2?"), ("assistant", "4")
    messages = [{"role": role, "content": text} for role, text in texts]
    row = episode(1, 0, "4", turns=1, messages=messages) | {"prompt": messages[:3]}
    record = group_record([row, row])
    assert [one["parts"][0][1] for one in record["opening"]] == ["1+1?", "2", "2+2?"]
    assert [len(one["messages"]) for one in record["episodes"]] == [1, 1]


def test_a_demonstration_keeps_its_reasoning_calls_and_long_numbers():
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    reply = {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]}
    question = {"role": "user", "content": [{"type": "text", "text": "what?"}]}
    record = group_record(
        [{"step": 1, "prompt": [question, reply], "response": "a", "label": 9**30}]
    )
    assert [one["parts"] for one in record["opening"]] == [
        [("text", "what?")],
        [("reasoning", "hm"), ("call", '{"name": "look", "arguments": {}}')],
    ]
    assert record["about"] == {"label": str(9**30)}


def test_a_pair_has_its_chosen_and_rejected_answers_side_by_side():
    pair = group_record([{"step": 1, "prompt": "Which?", "response": "this", "rejected": "that"}])
    sides = [(one["title"], last_text(one)) for one in pair["episodes"]]
    assert sides == [("chosen", "this"), ("rejected", "that")]


def test_the_warnings_are_those_of_the_console(tmp_path, out, capsys):
    config = RunConfig(model="m", out="o", steps=12, data=Data(prompts="p", tools="t.py"))
    (tmp_path / "resolved.toml").write_text(dump_config(config))
    loggers = JsonLines(tmp_path), Console(config)
    for step in range(1, 13):
        row = {"step": step, "reward": 1, "best_reward": 2, "lr": 1e-5, "skipped": 0}
        row |= {"entropy": float("nan") if step == 1 else 0.3**step, "trained_tokens": 9}
        row |= {"truncated": float(step in (1, 7, 8, 9)), "update_seconds": 1.0}
        row |= {"tool_calls": step > 2, "tool_errors": 0, "sampler_gap": float(step > 10)}
        for logger in loggers:
            logger.log(row, [])
    loggers[1].close()
    said = re.findall("^warning, (.*)", capsys.readouterr().out, re.MULTILINE)
    write_report([tmp_path], out)
    warnings = stored(out, "overview")[0][0]["runs"][0]["warnings"]
    assert [f"{one['when']}: {one['text']}" for one in warnings] == said
    assert {one["metric"]: one["spans"] for one in warnings} == {
        "truncated": [[1, 1], [9, 9]],
        "tool_calls": [[1, 2]],
        "entropy": [[6, 12]],
        "sampler_gap": [[11, 12]],
    }


def test_a_run_that_does_not_fit_keeps_whole_telling_groups(tmp_path, out, monkeypatch):
    rng = random.Random(0)
    rewards = {5: 9.0, 8: -9.0}  # by group; the odd groups are one source, the even ones another
    samples = [
        episode(step, group, rng.randbytes(300).hex(), rewards.get(group, 0) * at, source=name)
        for step in range(1, 66)
        for group, name in enumerate("ab" * 5)
        for at in range(2)
    ]
    metrics = [row | {"sampler_gap": float(row["step"] == 30)} for row in steps(65, truncated=0)]
    run = write_run(tmp_path / "run", metrics)
    write_report([run], out)
    limit = out.stat().st_size + 27_000
    monkeypatch.setattr(report, "PAGE_BYTES", limit)
    write_report([write_run(run, metrics, samples)], out)
    groups, note = stored(out, "training-0")
    assert limit - 2_000 < out.stat().st_size < limit + 1_000  # the notes come on top
    assert {len(one["episodes"]) for one in groups} == {2}
    places = [(one["step"], int(one["about"]["group_index"])) for one in groups]
    assert places[:24] == [(step, g) for step in (1, 65, 30, 33, 17, 49) for g in (0, 8, 1, 5)]
    assert note.startswith(f"{2 * len(groups)} of 1,300 episodes fit here")


def test_held_out_answers_that_do_not_fit_keep_the_first_and_last_step(tmp_path, out, monkeypatch):
    rows = [
        episode(step, group, "x" * 200, float(at == 7), source="ab"[group // 10])
        for step in range(41)
        for group in range(20)
        for at in range(8)
    ]
    monkeypatch.setattr(report, "TEXT_BYTES", 240_000)
    write_report([write_run(tmp_path / "run", steps(40), held_out=rows)], out)
    prompts, note = stored(out, "held-out-0")
    assert [one["about"]["group_index"] for one in prompts] == ["0", "10"]
    first, *between, last = prompts[0]["evaluations"]
    assert (first["step"], len(between), last) == (
        0,
        15,
        {"step": 40, "answers": 8, "reward": 1 / 8},
    )
    assert note.startswith("2 of 20 held-out prompts fit here")


def test_a_group_that_is_larger_than_the_page_is_shortened(tmp_path, out, monkeypatch):
    long = f"start {random.Random(0).randbytes(45_000).hex()} end"
    run = write_run(tmp_path / "run", steps(1))
    write_report([run], out)
    monkeypatch.setattr(report, "PAGE_BYTES", out.stat().st_size + 20_000)
    write_report([write_run(run, steps(1), [episode(1, 0, long)])], out)
    text = last_text(stored(out, "training-0")[0][0]["episodes"][0])
    assert text == f"{long[:2000]}\n[the report leaves out 86,010 characters here]\n{long[-2000:]}"


def test_a_very_long_curve_is_averaged(tmp_path, out):
    write_report([write_run(tmp_path, [{"step": n, "reward": n} for n in range(1, 4001)])], out)
    curve = stored(out, "overview")[0][0]["runs"][0]["curves"]["reward"]
    assert (curve["stride"], curve["steps"][-1], curve["values"][:2]) == (2, 4000, [1.5, 3.5])


def test_a_live_run_shows_its_finished_steps(tmp_path, out):
    run = write_run(tmp_path, steps(1), [episode(1, 0, "done"), episode(2, 0, "under way")])
    for name in ("metrics.jsonl", "samples.jsonl"):
        with (run / name).open("ab") as file:
            file.write('{"step": 2, "response": "é'.encode()[: -1 if "samples" in name else -3])
    write_report([run], out)
    [group], note = stored(out, "training-0")
    assert (last_text(group["episodes"][0]), note) == ("done", "Every episode is here: 1 in all.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"step": 1}\n{"step": \n{"step": 1}\n', "samples.jsonl:2: expected one JSON object"),
        ('{"step": 1}\r{"step": 1}\r', "samples.jsonl:1: expected one JSON object"),
        ('{"step": "1"}\n', "samples.jsonl:1: step must be a number"),
        ('{"step": 1, "reward": "1"}\n', "reward must be a number"),
        ('[{"step": 1}]\n', "no line is a JSON object with a `step`"),
    ],
)
def test_damaged_episodes_are_named(tmp_path, out, text, message):
    (write_run(tmp_path, steps(1)) / "samples.jsonl").write_text(text, newline="")
    with pytest.raises(InputError, match=message):
        write_report([tmp_path], out)
    assert not out.exists()


def test_the_command_writes_the_page(tmp_path, out, capsys):
    assert main(["report", str(mixed_run(tmp_path / "run")), "--out", str(out)]) == 0
    assert capsys.readouterr().out == f"wrote {out}\n"
    assert stored(out, "training-0")[1] == "Every episode is here: 9 in all."


def test_only_a_report_is_replaced(tmp_path, monkeypatch):
    run = write_run(tmp_path / "run", steps(1))
    (mine := tmp_path / "index.html").write_text("<html>mine</html>")
    (tmp_path / "link.html").symlink_to(mine)
    (tmp_path / "folder.html").mkdir()
    for name in ("index.html", "link.html", "folder.html"):
        with pytest.raises(InputError, match="is not a report"):
            write_report([run], tmp_path / name)
    assert mine.read_text() == "<html>mine</html>"
    with pytest.raises(InputError, match=r"must end in \.html"):
        write_report([run], run / "samples.jsonl")
    out = tmp_path / "report.html"
    with pytest.raises(InputError, match=r"there is no metrics\.jsonl"):
        write_report([tmp_path], out)
    write_report([run], out)
    write_report([write_run(run, steps(2))], out)
    assert stored(out, "overview")[0][0]["runs"][0]["lastStep"] == 2
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(InputError, match="`report` extra"):
        write_report([run], out)


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("the page's tests need chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Playwright turns the sandbox off, without which root cannot start the browser.
        yield playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)


@pytest.fixture
def opened(browser, out):
    """Opens a report of some runs. The test fails if the page complains or asks for anything."""
    context = browser.new_context(viewport={"width": 1400, "height": 2400})
    page = context.new_page()
    page.complaints = []
    page.on("pageerror", lambda error: page.complaints.append(str(error)))
    page.on("console", lambda line: line.type == "error" and page.complaints.append(line.text))
    page.on("request", lambda one: one.url == out.as_uri() or page.complaints.append(one.url))

    def open_report(*runs):
        write_report(runs, out)
        page.goto(out.as_uri())
        page.wait_for_selector("body.ready")
        page.wait_for_selector("#usual-charts .chart svg")
        page.wait_for_selector("#held-out-note:not(:empty)")
        return page

    yield open_report
    context.close()
    assert page.complaints == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def drawn(page, title):
    """A chart, and the points of its traces."""
    chart = page.locator(".charts > *", has=page.get_by_text(title, exact=True)).locator(".chart")
    chart.locator("svg").first.wait_for()
    return chart, chart.evaluate("(chart) => chart.data.map((trace) => [trace.x, trace.y])")


def mixed_run(folder, **settings):
    metrics = [
        row | {"source/Maths-1/reward": 0.25, "source/games/reward": 0.75, "truncated": 0}
        for row in steps(3)
    ]
    metrics[2]["sampler_gap"] = 0.5
    metrics[1]["sampler_gap"] = 0.0
    samples = []
    for step in (1, 2, 3):
        for reward in (0, 1):
            answer = f"It is {step}{reward} (a+b)."
            samples.append(
                episode(step, 0, answer, reward, source="Maths-1", advantage=reward - 0.5)
            )
        messages = [
            {"role": "user", "content": "question 1"},
            {"role": "assistant", "content": f"<think>Try one.</think>{CALL}"},
            {"role": "tool", "name": "look", "content": f"a key of step {step}"},
            {"role": "assistant", "content": "Found."},
        ]
        samples.append(episode(step, 1, "Found.", 1, source="games", turns=2, messages=messages))
    held_out = [
        episode(step, n, f"answer {n} at {step}", step / 3) for step in (0, 3) for n in (0, 1)
    ]
    return write_run(folder, metrics, samples, held_out, **settings)


def test_two_runs_have_their_curves_differences_and_warnings(tmp_path, opened):
    other = write_run(tmp_path / "b", steps(2), seed=1, optimizer={"lr": 0.2})
    page = opened(mixed_run(tmp_path / "a", seed=1, optimizer={"lr": 0.1}, exact=True), other)
    assert texts(page, "#differences td") == [
        *("exact", "true", "not set"),
        *("optimizer.lr", "0.1", "0.2"),
    ]
    [warning] = texts(page, "#warnings p")
    assert warning.startswith("a, from step 3 to the end: sampler_gap has jumped")
    _, lines = drawn(page, "Training reward")
    assert lines == [[[1, 2, 3], [0.333333, 0.666667, 1]], [[1, 2], [0.5, 1]], [[3], [1]]]
    _, lines = drawn(page, "Training reward by source")
    assert [values for _, values in lines[:2]] == [[0.25] * 3, [0.75] * 3]
    assert texts(page, "#usual-charts .legend > span")[:2] == ["Maths-1", "games"]
    page.select_option("#filters [name=run]", label="b")
    page.get_by_text("This run has no samples.jsonl").wait_for()
    assert texts(page, "#episode-rows tr") == []


def test_episodes_are_filtered_and_shown_with_their_groups(tmp_path, opened):
    page = opened(mixed_run(tmp_path / "run"))
    answers = "#episode-rows td:last-child"
    assert len(texts(page, answers)) == 9
    page.select_option("[name=source]", "Maths-1")
    page.fill("[name=lastStep]", "2")
    page.fill("[name=lowest]", "0.5")
    assert texts(page, answers) == ["It is 21 (a+b).", "It is 11 (a+b)."]
    page.fill("#filters [name=search]", "11 (A+b")
    assert (texts(page, answers), texts(page, "mark")) == (["It is 11 (a+b)."], ["11 (a+b"])
    assert texts(page, "#group .card .facts") == [
        "reward 0advantage -0.5",
        "reward 1advantage +0.5",
    ]
    left, right = (card.bounding_box() for card in page.locator("#group .card").all())
    assert left["y"] == right["y"]

    chart, _ = drawn(page, "Training reward")
    point = chart.locator(".point").nth(1).bounding_box()
    page.mouse.click(point["x"] + 2, point["y"] + 2)
    page.get_by_text("3 episodes", exact=True).wait_for()
    page.locator("#episode-rows tr", has_text="games").click()
    roles = ["assistant", "tool call", "tool · look", "assistant"]
    assert texts(page, "#group .card .role") == roles
    assert texts(page, "#group .reasoning .text") == ["<think>Try one.</think>"]
    assert texts(page, "#group .call .text") == [CALL]
    assert texts(page, "#group .tool .text") == ["a key of step 2"]


def test_a_held_out_prompt_has_its_answers_from_first_to_last(tmp_path, opened):
    page = opened(mixed_run(tmp_path / "run"))
    page.select_option("[name=prompt]", label="0 → 1 · question 1")
    assert texts(page, "#history h3") == ["Before training", "Step 3"]
    assert texts(page, "#history .text") == ["question 1", "answer 1 at 0", "answer 1 at 3"]
    page.fill("#held-out-choice [name=search]", "answer 0")
    assert texts(page, "#history .text")[0] == "question 0"


def test_the_theme_follows_the_system_and_the_button(tmp_path, opened):
    page = opened(mixed_run(tmp_path / "run"))

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(map(int, re.findall(r"\d+", colour))) / 3

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("[data-theme=dark]")
    assert brightness() < 50
    page.click("#theme")
    assert brightness() > 200


def test_sft_runs_and_those_of_earlier_releases_open(tmp_path, opened):
    prompt = [{"role": "user", "content": "Hello?"}]
    rows = [{"step": 1, "group_index": 0, "prompt": prompt, "response": "Hello.", "tokens": 2}]
    sft = write_run(tmp_path / "sft", [{"step": 1, "loss": 2.0, "eval_loss": 2.5}], rows)
    here = Path(__file__).parent
    page = opened(sft, here / "stored_run_v1", here / "stored_run_v3" / "out")
    assert texts(page, "#group .text") == ["Hello?", "Hello."]
    page.select_option("#filters [name=run]", label="out")
    count = len((here / "stored_run_v3/out/samples.jsonl").read_bytes().splitlines())
    page.get_by_text(f"Every episode is here: {count} in all.").wait_for()
    assert len(texts(page, "#episode-rows tr")) == count


@pytest.fixture
def server():
    """A server of our own on loopback, which notes what it is asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_what_a_model_wrote_stays_text_and_the_page_asks_for_nothing(tmp_path, opened, server):
    url, asked = server
    markup = (
        f'</script><script>window.ran=1</script><img src="{url}/img" onerror="window.ran=1">'
        f'<a href="{url}/a">link</a><!-- $script &amp; \u2028 %{{x}} 🙂'
    )
    messages = [
        {"role": "user", "content": markup},
        {"role": "assistant", "content": markup + "\ud83d"},
        {"role": markup, "name": markup, "content": markup},
    ]
    row = episode(1, 0, markup, prompt=markup, turns=1, messages=messages)
    row |= dict.fromkeys(("source", "label", "error", markup), markup)
    metrics = steps(1, **{f"source/{markup}/reward": 1, "source/b/reward": 0, markup: 1})
    folder = tmp_path / "<img src=x>\"$style'"
    page = opened(write_run(folder, metrics, [row], [row], model=markup, **{markup: markup}))
    page.click("#other-metrics summary")
    chart, _ = drawn(page, "Training reward by source")
    point = chart.locator(".point").first.bounding_box()
    page.mouse.move(point["x"] + 2, point["y"] + 2)
    assert f'<a href="{url}/a">link</a>' in chart.locator(".hovertext").text_content()
    for section in ("#group", "#history"):
        shown = page.locator(f"{section} .text").evaluate_all(
            "(all) => all.map((one) => one.textContent.toWellFormed())"
        )
        assert shown == [markup, markup + "\ufffd", markup]
    assert page.title() == f"{folder.name} · Lockstep report"
    assert page.locator("img, main script, svg a").count() == 0
    assert page.complaints == []

    # Even markup that did get into the page could neither run nor load anything.
    page.evaluate("(markup) => document.body.insertAdjacentHTML('beforeend', markup)", markup)
    assert (
        page.evaluate("(url) => fetch(url).then(() => 'sent', () => 'refused')", url) == "refused"
    )
    assert any("Content Security Policy" in text for text in page.complaints)
    assert (page.evaluate("window.ran"), asked) == (None, [])
    page.close()
    page.complaints.clear()
