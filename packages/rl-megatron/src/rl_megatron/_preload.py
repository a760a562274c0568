"""Imported once by the fork server, so that each rank starts with the slow imports done."""

import importlib

from rl_megatron._quiet import quiet_libraries

quiet_libraries()
importlib.import_module("rl_megatron._run")
