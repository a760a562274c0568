import difflib
import subprocess
import sys

import pytest
from workspace import ROOT


def test_nothing_public_has_changed(tmp_path):
    # In a process of its own, since importing rl_testing.compat stands in for Megatron.
    subprocess.run([sys.executable, ROOT / "tools/public_api.py", tmp_path / "now"], check=True)
    pinned = (ROOT / "tests/public_api.txt").read_text().splitlines()
    now = (tmp_path / "now").read_text().splitlines()
    if diff := "\n".join(difflib.unified_diff(pinned, now, "pinned", "now", lineterm="")):
        advice = "If docs/contributing.md allows this change, run `make api` and commit the result."
        pytest.fail(f"{diff}\n\n{advice}", pytrace=False)
