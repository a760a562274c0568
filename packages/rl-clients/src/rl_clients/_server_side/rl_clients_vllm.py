# It runs in the server's own environment, so it imports nothing of rl-clients.
# mypy: ignore-errors
"""What vLLM lacks for training: weights over a torch process group, and a key on every route.

vLLM's own transfer engines need its CUDA communicator on the sender, and so vLLM itself there.
"""

import hmac
import os
from datetime import timedelta

import torch
import torch.distributed as dist


class WeightReceiver:
    """For `--worker-extension-cls`: vLLM adds these to its workers, for `/collective_rpc`."""

    _rl_group = None

    def rl_nccl(self):
        from rl_clients_nccl import nccl_settings

        return nccl_settings()

    def rl_join(
        self, group_name, master_address, master_port, rank_offset, world_size, backend, seconds
    ):
        self.rl_leave()
        timeout = timedelta(seconds=seconds)
        store = dist.TCPStore(master_address, master_port, timeout=timeout)
        # The prefixes are torch's own for a named group, which SGLang's side has too.
        for prefix in (group_name, f"{group_name}/", "cuda/" if backend == "nccl" else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        kind = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
        self._rl_group = kind(store, rank_offset + self.rank, world_size, timeout)

    def rl_leave(self, **_):
        group, self._rl_group = self._rl_group, None
        if group is not None:
            group.shutdown()

    def rl_begin(self):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.get_model())

    def rl_receive(self, names, dtypes, shapes, **_):
        from vllm.config import set_current_vllm_config

        tensors = [
            torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
        # All of them before any is loaded, or a fault in one would leave the sender waiting.
        for work in [self._rl_group.broadcast([tensor]) for tensor in tensors]:
            work.wait()
        with set_current_vllm_config(self.vllm_config):
            self.get_model().load_weights(zip(names, tensors, strict=True))

    def rl_end(self):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(self.get_model(), self.model_config)


class RequireKey:
    """For `--middleware`. vLLM's own check leaves out the routes that change its weights."""

    def __init__(self, app):
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope, receive, send):
        from starlette.responses import JSONResponse

        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health"
        is_allowed = is_open or hmac.compare_digest(given, self._expected)
        app = self._app if is_allowed else JSONResponse({"error": "Unauthorized"}, 401)
        await app(scope, receive, send)
