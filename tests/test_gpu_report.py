"""`make gpu-report`, at toy sizes."""

import re

import gpu_report
import pytest
from workspace import ROOT


def verdicts(path):
    table = path.read_text().partition("\n## ")[0]
    return dict(re.findall(r"^\| (.+?) \| (.+?) \| \d+ \|$", table, re.MULTILINE))


def test_a_part_that_fails_or_hangs_is_reported_with_its_output(tmp_path):
    scripts = {"fails": f"print('{ROOT}/x.py'); exit(3)", "hangs": "import time; time.sleep(99)"}
    outcomes = [
        gpu_report.run(gpu_report.Part(name, ["-c", code]), 0.2 if name == "hangs" else 60)
        for name, code in scripts.items()
    ]
    (path := tmp_path / "report.md").write_text(gpu_report.report("x", outcomes, tmp_path))
    assert verdicts(path) == {"fails": "FAILED with status 3", "hangs": "OUT OF TIME"}
    assert "\n./x.py\n" in path.read_text()


def test_one_benchmark_gets_into_the_report(tmp_path):
    out = tmp_path / "report.md"
    assert gpu_report.main(["--toy", "--out", str(out), "--only", "bench_engine"]) == 0
    assert re.search(r"long-tailed \| [\d.]+ \| [\d.]+ \| [\d.]+×", out.read_text())


@pytest.mark.slow
def test_every_part_runs(tmp_path):
    out = tmp_path / "report.md"
    assert gpu_report.main(["--toy", "--out", str(out)]) == 0, out.read_text()
    assert verdicts(out).keys() >= {"cuda tests", "verify", "bench_exact", "bench_attention"}
    assert "every layout gave the same bits" in out.read_text()
    assert "this CPU has the CPUs' digests" in out.read_text()
