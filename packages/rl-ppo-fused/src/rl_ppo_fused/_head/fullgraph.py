"""Asks the compiler whether a graph break is allowed. Importing this imports the compiler."""

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator


@torch.compiler.assume_constant_result
def graph_must_be_whole() -> bool:
    """Whether `torch.compile(fullgraph=True)` is tracing. If that is unknown, yes always works."""
    try:
        return bool(InstructionTranslator.current_tx().one_graph)
    except AttributeError:
        return True
