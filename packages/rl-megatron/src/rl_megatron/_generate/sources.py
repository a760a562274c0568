from typing import Any

from rl_megatron._generate.driver import GeneratorDriver


def InTurn(engine: Any) -> Any:
    return GeneratorDriver(engine, engine, frozenset())
