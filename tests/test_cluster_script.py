"""The manual's Slurm script, run by bash against stand-ins for Slurm's two commands."""

import re
import subprocess
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[1] / "docs" / "cluster.md"
STAND_INS = 'srun() { echo srun "$@"; return $STATUS; }; scontrol() { echo scontrol "$@"; }\n'


@pytest.mark.parametrize("status", [0, 1, 75])
def test_a_dead_rank_ends_the_job_a_rank_has_its_share_and_only_a_stop_is_queued_again(status):
    (script,) = re.findall(r"(?s)#!/bin/bash\n.*?(?=```)", MANUAL.read_text())
    requests = dict(re.findall(r"--([\w-]+)=(\S+)", " ".join(re.findall("#SBATCH.*", script))))
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": requests["cpus-per-task"]}
    done = subprocess.run(
        ["/bin/bash", "-c", STAND_INS + script],
        env=job | {"STATUS": str(status), "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (status, "")
    assert re.search(
        rf"srun --wait=[1-9]\d* --cpus-per-task={requests['cpus-per-task']} ", done.stdout
    )
    assert requests["mem"] == "0"
    assert ("scontrol requeue 7" in done.stdout) == (status == 75)
