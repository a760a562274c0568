"""Install packages as a user would, in fresh environments outside the checkout, and run them.

wheel  each wheel alone, then with its test extra and its tests that are not slow
pip    rl-megatron from the wheels with pip, then `train`, `step` and `verify`
git    rl-megatron from this clone's last commit with uv, then `train`, `step` and `verify`

The wheels come from dist/. Ours are always named by path or URL, so no index is asked for them.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from importlib.metadata import Distribution, distributions
from pathlib import Path

from workspace import PACKAGES, ROOT, module_of, name_of, siblings, third_parties

UV = str(ROOT / ".tools" / "uv")
TRAINER = "rl-megatron"
WITHOUT_TORCH = ("rl-clients", "rl-dpsched", "rl-envs")
PINNED_ON = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]["exclude-newer"]
# The checkout must not be importable, and torch starts slowly unless its bytecode is cached.
HIDDEN_VARIABLES = ("PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")


class Environment:
    def __init__(self, folder: Path, python: str, lowest: bool) -> None:
        self.folder = folder
        self.bin = folder / "venv" / "bin"
        self.resolution = "lowest-direct" if lowest else "highest"
        folder.mkdir(parents=True)
        self.run(UV, "venv", "--quiet", "--no-config", "--python", python, "venv")

    def run(self, *command: str | Path) -> None:
        print("+", shlex.join(map(str, command)), flush=True)
        variables = {k: v for k, v in os.environ.items() if k not in HIDDEN_VARIABLES}
        variables["PATH"] = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        if status := subprocess.run(command, cwd=self.folder, env=variables).returncode:
            sys.exit(f"{self.folder.name}: the last command ended with status {status}")

    def install(self, *arguments: str | Path) -> None:
        options = ["--quiet", "--no-config", "--python", "venv", "--exclude-newer", PINNED_ON]
        self.run(UV, "pip", "install", *options, "--resolution", self.resolution, *arguments)

    def installed(self) -> dict[str, Distribution]:
        folders = [str(path) for path in self.folder.glob("venv/lib/python*/site-packages")]
        return {name_of(found.name): found for found in distributions(path=folders)}


def find_python(version: str) -> str | None:
    variables = dict(os.environ)
    if shutil.which("pyenv"):  # its shims answer only for the versions that are selected
        listed = subprocess.run(["pyenv", "versions", "--bare"], capture_output=True, text=True)
        variables["PYENV_VERSION"] = ":".join(listed.stdout.split())
    command = [UV, "python", "find", "--no-config", "--no-project", "--system", version]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else None


def wheels(package: str, extras: Sequence[str] = ()) -> list[Path]:
    """The package's wheel, and those of the siblings that it needs."""
    return [
        ROOT / "dist" / f"{module_of(name)}-{PACKAGES[name]['version']}-py3-none-any.whl"
        for name in [package, *siblings(package, extras)]
    ]


def check_contents(environment: Environment, package: str) -> None:
    installed = environment.installed()
    shown = sorted(installed.keys() & map(name_of, third_parties(package)))
    print(f"{package} with", ", ".join(f"{n} {installed[n].version}" for n in shown), flush=True)
    unwanted = {"megatron-core", "torch"} if package in WITHOUT_TORCH else {"megatron-core"}
    if package != TRAINER and (found := installed.keys() & unwanted):
        sys.exit(f"{package} pulls in {', '.join(sorted(found))}")
    for name in [package, *siblings(package)]:
        origin = json.loads(installed[name].read_text("direct_url.json") or "{}").get("url", "")
        if not origin.startswith(ROOT.as_uri()):
            sys.exit(f"{name} came from {origin or 'an index'}, not from this clone")
        pages = [page.name for page in ROOT.glob(f"packages/{name}/docs/*.md")]
        files = {file.name for file in installed[name].files or ()}
        if missing := {"py.typed", "LICENSE", *pages} - files:
            sys.exit(f"{name} was installed without {', '.join(sorted(missing))}")


def check_wheel(environment: Environment, package: str, pytest_arguments: Sequence[str]) -> None:
    # Third parties are named too, as uv takes the lowest version only of what it is asked for.
    environment.install(*wheels(package), *third_parties(package))
    check_contents(environment, package)
    environment.run("python", "-c", f"from {module_of(package)} import *")
    for script in PACKAGES[package].get("scripts", {}):
        environment.run(environment.bin / script, "--help")
    environment.install(*wheels(package, ["test"]), *third_parties(package, ["test"]))
    tests = ROOT / "packages" / package / "tests"
    shutil.copytree(tests, environment.folder / "tests", ignore=shutil.ignore_patterns("*.pyc"))
    # The slow tests have a nightly workflow of their own. A later -m replaces this one.
    options = ["--strict-markers", "-ra", "-m", "not slow", *pytest_arguments]
    options += ["-o", "markers=slow"]  # a package without slow tests does not declare the marker
    environment.run("python", "-m", "pytest", *options)


def install_with_pip(environment: Environment) -> None:
    # Most users have torch already, and uv takes it from its cache.
    environment.install(*(line for line in third_parties(TRAINER) if name_of(line) == "torch"))
    environment.run("python", "-m", "ensurepip")
    environment.run("python", "-m", "pip", "install", "--quiet", "--no-compile", *wheels(TRAINER))


def install_from_git(environment: Environment) -> None:
    # With the index shut for the second step, a sibling can only come from the repository.
    environment.install(*third_parties(TRAINER), "hatchling>=1.27")
    url = f"git+{ROOT.as_uri()}#subdirectory=packages/{TRAINER}"
    environment.install("--no-index", "--no-build-isolation", f"{TRAINER} @ {url}")


def check_trainer(environment: Environment) -> None:
    check_contents(environment, TRAINER)
    environment.run("python", ROOT / "tools" / "tiny_inputs.py")
    command = environment.bin / TRAINER
    inputs = ["--model=my-model", "--rollouts=rollouts.jsonl"]
    environment.run(command, "step", *inputs, "--algorithm=ppo", "--tp=2", "--pp=2", "--out=run")
    mixture = ["--model=my-mixture", "--set=lora.rank=2", "--dp=2", "--ep=2"]
    environment.run(command, "train", "run.toml", *mixture, "--distributed-optimizer")
    for out in ("run", "trained"):
        if not (environment.folder / out / "hf" / "model.safetensors").is_file():
            sys.exit(f"there is no model in {out}")
    environment.run(command, "verify", *inputs, "--layouts", "dp=1", "dp=2,cp=2")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("check", choices=["wheel", "pip", "git"])
    add("--packages", nargs="*", choices=list(PACKAGES), help="for wheel; default: all")
    add("--pytest", type=shlex.split, default=[], help="for wheel: pytest's arguments")
    add("--python", default="3.11", help="a version")
    add("--versions", choices=["lowest", "newest"], default="newest", help="of the dependencies")
    add("--optional", action="store_true", help="succeed if that Python is missing")
    add("--keep", type=Path, metavar="FOLDER", help="make the environments here, and leave them")
    options = parser.parse_args()

    python = find_python(options.python)
    if python is None and options.optional:
        print(f"SKIPPED: the {options.check} check, as Python {options.python} was not found")
        return
    if python is None:
        sys.exit(f"Python {options.python} was not found; `{UV} python install` can fetch it")
    for package in (options.packages or PACKAGES) if options.check == "wheel" else [TRAINER]:
        name = f"{package}-{options.check}-{options.python}-{options.versions}"
        with tempfile.TemporaryDirectory(prefix="lockstep-") as temporary:
            folder = Path(options.keep or temporary).resolve() / name
            if folder.exists():
                sys.exit(f"{folder} exists already")
            environment = Environment(folder, python, options.versions == "lowest")
            if options.check == "wheel":
                check_wheel(environment, package, options.pytest)
            else:
                (install_with_pip if options.check == "pip" else install_from_git)(environment)
                check_trainer(environment)
        print(f"OK: {name}", flush=True)


if __name__ == "__main__":
    main()
