"""Warnings that every rank meets at every step, and that the user should read once."""

import logging

import torch.distributed as dist

_log = logging.getLogger(__name__)
_given: set[str] = set()


def warn_once(template: str, *values: object) -> None:
    if template not in _given and not (dist.is_initialized() and dist.get_rank()):
        _given.add(template)
        _log.warning(template, *values)
