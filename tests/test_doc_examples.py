"""Every `python` block of the manual runs as a script, each in a warm process of its own."""

import os
import re
import runpy
import shutil

import pytest
from doc_pages import TUTORIAL, blocks
from workspace import ROOT

from rl_testing import run_ranks

TRAINER_IMPORTS = ("rl_megatron._commands.preload", "transformers.models.llama.modeling_llama")
# The tutorial's blocks need its earlier steps, so test_doc_tutorial.py runs them.
SCRIPTS = [block for block in blocks("python") if block.page != TUTORIAL]


def uses_the_trainer(block):
    return "rl_megatron" in block.text or "my-model" in block.text


def run_script(script, folder, is_test=False):
    os.chdir(folder)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    if is_test:
        assert pytest.main(["-q", str(script)]) == pytest.ExitCode.OK
    else:
        runpy.run_path(str(script), run_name="__main__")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A folder with `my-model` and `rollouts.jsonl`."""
    folder = tmp_path_factory.mktemp("inputs")
    arguments = (ROOT / "tools/tiny_inputs.py", folder)
    run_ranks(run_script, 1, args=arguments, backend=None, preload=TRAINER_IMPORTS)
    return folder


# The trainer's come last, so that the fork server makes their slow imports once.
@pytest.mark.parametrize("block", sorted(SCRIPTS, key=uses_the_trainer), ids=str)
def test_python_block_runs(block, tmp_path, request):
    preload = ()
    if uses_the_trainer(block):
        preload = TRAINER_IMPORTS
        shutil.copytree(request.getfixturevalue("inputs"), tmp_path, dirs_exist_ok=True)
    script = tmp_path / "example.py"
    script.write_text("\n" * block.line + block.text)  # a traceback has the page's line numbers
    is_test = re.search(r"^def test_", block.text, re.MULTILINE) is not None
    arguments = (script, tmp_path, is_test)
    run_ranks(run_script, 1, args=arguments, backend=None, preload=preload, timeout=300)
