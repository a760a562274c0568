"""What actionlint cannot know about the workflows."""

import re
import subprocess
import sys
from unittest import mock

import check_install
import pytest
import yaml
from workspace import PACKAGES, ROOT

FILES = {path.stem: path.read_text() for path in (ROOT / ".github/workflows").glob("*.yml")}
# BaseLoader keeps the key `on`, which YAML would otherwise read as a boolean.
WORKFLOWS = {name: yaml.load(text, yaml.BaseLoader) for name, text in FILES.items()}


def test_every_package_is_in_the_matrix():
    assert WORKFLOWS["packages"]["jobs"]["wheel"]["strategy"]["matrix"]["package"] == [*PACKAGES]


def test_no_pull_request_reaches_a_self_hosted_runner():
    triggers = {
        on for name in FILES if "self-hosted" in FILES[name] for on in WORKFLOWS[name]["on"]
    }
    assert triggers == {"push", "workflow_dispatch"}


def test_only_publishing_may_write():
    assert all(flow["permissions"] in ({}, {"contents": "read"}) for flow in WORKFLOWS.values())
    writers = {
        (name, job_name, scope)
        for name, flow in WORKFLOWS.items()
        for job_name, job in flow["jobs"].items()
        for scope, access in job.get("permissions", {}).items()
        if access != "read"
    }
    assert writers == {("release", "publish", "id-token")}


@pytest.mark.parametrize("name", sorted(FILES))
def test_actions_are_pinned_to_commits(name):
    versions = re.findall(r"uses: \S+@(\S+)", FILES[name])
    assert versions
    assert [version for version in versions if not re.fullmatch("[0-9a-f]{40}", version)] == []


def test_make_release_checks_with_the_twine_that_uploads():
    # From the action's requirements/runtime.txt at that commit. Earlier ones refuse metadata 2.5.
    tools = {"dc37677b2e1c63e2034f94d8a5b11f265b73ba33": ["twine==7.0.0", "packaging==26.2"]}
    (commit,) = re.findall(r"gh-action-pypi-publish@(\w+)", FILES["release"])
    recipe = subprocess.check_output(["make", "--dry-run", "release"], cwd=ROOT, text=True)
    (check,) = [line.split() for line in recipe.splitlines() if "twine check" in line]
    assert [word for word in check if "==" in word] == tools[commit]


def test_a_wheel_is_checked_without_its_slow_tests(tmp_path, monkeypatch):
    monkeypatch.setattr(check_install, "check_contents", lambda *_: None)
    environment = mock.Mock(folder=tmp_path)
    check_install.check_wheel(environment, "rl-clients", ["--collect-only", "-q"])
    _, *arguments = environment.run.call_args.args
    selected = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
    assert "test_clients_faults.py" in selected
    assert "test_clients_real.py" not in selected
