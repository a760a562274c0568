"""Write each package's copy of `kernel_runtime/`. Run it as `make runtime` after an edit there."""

from pathlib import Path

from workspace import ROOT, module_of

_BASE = ("__init__", "cache", "jit", "llvm", "memory", "pipeline", "threads")
MODULES = {
    "rl-attention": (*_BASE, "exp", "exp_fit", "triton_math", "vectors"),
    "rl-detcollective": _BASE,
    "rl-ppo-fused": (*_BASE, "exp", "exp_fit", "triton_math", "vectors"),
}


def folder_of(package: str) -> Path:
    return ROOT / "packages" / package / "src" / module_of(package) / "_runtime"


def files_of(package: str) -> dict[str, str]:
    """The name and text of each file that the package's copy must have."""
    return {
        f"{name}.py": f"# Generated from kernel_runtime/{name}.py by `make runtime`. Do not edit.\n"
        + (ROOT / "kernel_runtime" / f"{name}.py").read_text("utf-8")
        for name in MODULES[package]
    }


def main() -> None:
    for package in MODULES:
        folder = folder_of(package)
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("*.py"):
            stale.unlink()
        for name, text in files_of(package).items():
            (folder / name).write_text(text, "utf-8")


if __name__ == "__main__":
    main()
