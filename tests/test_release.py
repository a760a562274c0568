import subprocess
import sys

import pytest
from release import package_to_release
from workspace import PACKAGES, ROOT

TAGS = {name: f"{name}-v{project['version']}" for name, project in PACKAGES.items()}


@pytest.mark.parametrize("package", PACKAGES)
def test_a_tag_names_its_package(package):
    assert package_to_release(TAGS[package], TAGS.values()) == package


@pytest.mark.parametrize("tag", ["rl-cp-v99.0.0", "rl-cp-v", TAGS["rl-cp"] + ".0"])
def test_the_tag_must_equal_the_version(tag):
    with pytest.raises(ValueError, match=f"rl-cp has version {PACKAGES['rl-cp']['version']}"):
        package_to_release(tag, TAGS.values())


@pytest.mark.parametrize("tag", ["", "v0.1.0", "rl-cp-0.1.0", "rl_cp-v0.1.0", "rl-other-v0.1.0"])
def test_other_tags_are_refused(tag):
    with pytest.raises(ValueError, match="is not NAME-vVERSION"):
        package_to_release(tag, TAGS.values())


@pytest.mark.parametrize(("package", "first"), [("rl-cp", "rl-testing"), ("rl-megatron", "rl-cp")])
def test_siblings_are_released_first(package, first):
    with pytest.raises(ValueError, match=f"first release {TAGS[first]}$"):
        package_to_release(TAGS[package], set(TAGS.values()) - {TAGS[first]})


def test_the_script_prints_the_package_or_fails():
    def run(tag):
        command = [sys.executable, ROOT / "tools/release.py", tag]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout

    assert run(TAGS["rl-dpsched"]) == (0, "rl-dpsched\n")
    assert run("rl-dpsched-v99") == (1, "")
