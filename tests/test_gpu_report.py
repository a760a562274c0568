"""`make gpu-report` and `make gpu-kit`, at toy sizes."""

import re
import shutil
import subprocess
import sys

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


def test_the_targets_get_into_the_report(tmp_path):
    out = tmp_path / "report.md"
    assert gpu_report.main(["--toy", "--out", str(out), "--only", "8B"]) == 0, out.read_text()
    assert re.search(r"8B, exact: an update [\d,]+ tokens/s \(\d+% of arithmetic", out.read_text())
    assert out.read_text().partition("\n## ")[0].count("| not judged on a CPU |") == 4


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="the kit is for Python 3.12")
def test_the_kit_runs_on_its_own_wheels(tmp_path):
    subprocess.run(["make", "-C", ROOT, "gpu-kit"], check=True)
    kit = shutil.copytree(ROOT / "dist" / "gpu-kit", tmp_path / "kit")
    command = [sys.executable, kit / "run.py", "--toy", "--only", "train --exact"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert verdicts(tmp_path / "gpu-report.md") == {"train --exact": "ok"}


@pytest.mark.slow
def test_every_part_runs(tmp_path):
    out = tmp_path / "report.md"
    assert gpu_report.main(["--toy", "--out", str(out)]) == 0, out.read_text()
    assert verdicts(out).keys() >= {"cuda tests", "train", "verify", "hybrid", "bench_attention"}
    assert "every layout gave the same bits" in out.read_text()
    assert "this CPU has the CPUs' digests" in out.read_text()
