"""The manual's settings load, its commands parse and are safe, and its links lead somewhere."""

import re
import tomllib
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

import pytest
from doc_pages import PAGES, anchors, blocks, commands, inline_code, links, shell_blocks
from public_api import command_parser
from workspace import PACKAGES, ROOT, module_of, name_of, siblings

from rl_megatron import load_config
from rl_megatron._config.files import parse_value

COMMANDS = {
    spelling: command
    for command, project in PACKAGES.items()
    if command in project.get("scripts", {})
    for spelling in (command, module_of(command))
}
REQUIRED_SETTINGS = {"model": "my-model", "out": "run", "steps": 1, "data.prompts": "p.jsonl"}
# What may stand just before a command's name, as in `torchrun -m` and `uv run`.
LAUNCHERS = {"-m", "--module", "--no-python", "run", "--no-sync", "srun", "time"}


def load_settings(folder, text="", overrides=()):
    (folder / "run.toml").write_text(text)
    given = tomllib.loads(text)
    given |= {f"data.{key}": None for key in given.get("data", {})}
    if "data.sources" in given:  # each of them has its own
        given["data.prompts"] = None
    missing = {key: value for key, value in REQUIRED_SETTINGS.items() if key not in given}
    return load_config(folder / "run.toml", missing | dict(overrides))


@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_settings_load(block, tmp_path):
    if not {"project", "tool"} & tomllib.loads(block.text).keys():  # else a pyproject.toml
        load_settings(tmp_path, block.text)


def our_command(words):
    """The name and arguments of the command of ours that these words run, if they run one."""
    for at, word in enumerate(words):
        starts = all(re.match(r"\w+=", earlier) for earlier in words[:at])
        if (starts or words[at - 1] in LAUNCHERS) and PurePath(word).name in COMMANDS:
            return COMMANDS[PurePath(word).name], words[at + 1 :]
    return None


@pytest.mark.parametrize("block", shell_blocks(), ids=str)
def test_commands_parse(block, tmp_path):
    for name, arguments in filter(None, map(our_command, commands(block.text))):
        if {"--help", "--version"} & set(arguments):
            continue
        options = vars(command_parser(name).parse_args(arguments))
        layouts = [
            f"layout.{x}" for sizes in options.get("layouts") or () for x in sizes.split(",")
        ]
        pairs = [text.split("=", 1) for text in [*options.get("set", ()), *layouts]]
        load_settings(tmp_path, overrides={key: parse_value(value) for key, value in pairs})


def all_commands(containing):
    for snippet in shell_blocks() + inline_code():
        if containing in snippet.text:
            yield from ((snippet, words) for words in commands(snippet.text))


def test_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    used = {
        (str(snippet), word)
        for snippet, words in all_commands("make ")
        if words[0] == "make"
        for word in words[1:]
        if re.fullmatch(r"\w[\w-]*", word)
    }
    assert used
    assert [(place, target) for place, target in used if target not in targets] == []


def left_to_an_index(words):
    """Our packages that this `pip install` would look for by name, where anyone's could be."""
    located, needed = set(), set()
    for word in words[words.index("install") + 1 :]:
        extras = re.findall(r"[\w-]+", "".join(re.findall(r"\[(.*?)\]", word)))
        if word.endswith(("packages/*", "dist/*.whl")):
            located |= PACKAGES.keys()
        elif found := re.search(r"(?:packages|dist)/(rl[-_a-z]+[a-z])", word):
            package = name_of(found[1])
            located.add(package)
            # uv takes the siblings of a workspace's member from the same source; pip cannot.
            if words[0] != "uv" or "dist/" in word or "--no-sources" in words:
                needed.update(siblings(package, extras))
        elif name_of(word) in PACKAGES:
            needed.add(name_of(word))
    return needed - located


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("pip install rl_cp", {"rl-cp"}),
        ("pip install --find-links dist rl-cp", {"rl-cp"}),
        ("pip install './packages/rl-cp[test]'", {"rl-testing"}),
        ("pip install ./packages/rl-megatron", PACKAGES.keys() - {"rl-megatron", "rl-testing"}),
        ("uv pip install 'dist/rl_cp-0.1.0-py3-none-any.whl[test]'", {"rl-testing"}),
        ("pip install ./packages/rl-testing './packages/rl-cp[test]'", set()),
        ("pip install ./packages/*", set()),
    ],
)
def test_an_unsafe_install_is_recognised(command, names):
    assert left_to_an_index(next(commands(command))) == names


def test_no_install_command_can_fetch_a_strangers_package():
    found = [(s, words) for s, words in all_commands("pip install ") if "install" in words]
    assert found
    assert {str(s): names for s, words in found if (names := left_to_an_index(words))} == {}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page, all_links):
    broken = []
    for link in (link for link in all_links if link.page == page):
        url = urlsplit(link.text)
        target = page.parent / unquote(url.path) if url.path else page
        if url.scheme:
            continue
        names_a_heading = url.fragment and target.suffix == ".md"
        if not target.exists() or (names_a_heading and url.fragment not in anchors(target)):
            broken.append(f"{link}: {link.text}")
    assert broken == []


@pytest.mark.parametrize("package", sorted(PACKAGES.keys() - {"rl-megatron"}))
def test_a_small_package_has_a_short_readme_that_leads_to_its_pages(package, all_links):
    folder = ROOT / "packages" / package
    readme = folder / "README.md"
    assert len(readme.read_text().split()) <= 700
    pages = set(folder.glob("docs/*.md"))
    assert pages
    assert pages <= {folder / urlsplit(link.text).path for link in all_links if link.page == readme}
    # `make check-wheels` looks for the pages in the installed wheel.
    build = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    assert "docs" in build["targets"]["wheel"]["only-include"]
    assert build["targets"]["wheel"]["sources"]["docs"] == f"{module_of(package)}/docs"


@pytest.fixture(scope="module")
def all_links():
    return links()
