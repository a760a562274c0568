"""An async client that samples rollouts from vLLM and SGLang, and syncs weights to them."""

from rl_clients._client import Client
from rl_clients._command import ServerCommand
from rl_clients._errors import NoServerError, ServerError
from rl_clients._messages import Answer, Probe
from rl_clients._weights import write_weights

__all__ = [
    "Answer",
    "Client",
    "NoServerError",
    "Probe",
    "ServerCommand",
    "ServerError",
    "write_weights",
]
