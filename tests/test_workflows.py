"""What actionlint cannot know about the workflows."""

import re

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
