"""A `Sampler` on a whole `transformers` copy of the policy."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from rl_megatron._dist.threads import each_on_one_thread
from rl_megatron._families.spec import ModelSpec
from rl_megatron._generate.interface import Answer, Request


class TransformersSampler:
    """Each answer has its own random stream, and each prompt is read once for all its answers.

    With `exact`, each prompt's answers are drawn as a batch of their own on one thread, so they do
    not depend on which other prompts this rank has.
    """

    def __init__(
        self,
        spec: ModelSpec,
        ends: frozenset[int],
        device: torch.device,
        dtype: torch.dtype,
        *,
        batch_size: int,
        exact: bool,
    ) -> None:
        self._ends, self._device, self._exact = ends, device, exact
        self._batch_size = 1 if exact else batch_size
        dtype = dtype if device.type == "cuda" else torch.float32  # far faster on most CPUs
        self._model = AutoModelForCausalLM.from_pretrained(
            spec.folder, config=copy.deepcopy(spec.hf), dtype=dtype
        )
        if spec.tied:  # transformers 5.0 unties a table that is stored twice
            self._model.lm_head.weight = self._model.get_input_embeddings().weight
        self._model.to(device).eval().requires_grad_(False)
        # transformers renamed this argument within version 5.
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_keyword = "cache" if renamed else "past_key_values"
        for param in self._model.parameters():
            param.data = param.data.clone()  # they may be views of the mapped file

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            self._model.get_parameter(name).copy_(tensor.detach())

    def sample(self, requests: Sequence[Request]) -> list[list[Answer]]:
        batches = list(self._batches(requests))
        if self._exact:
            drawn = each_on_one_thread(self._sample_batch, batches, self._device)
        else:
            drawn = [self._sample_batch(batch) for batch in batches]
        return [answers for batch in drawn for answers in batch]

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        batch: list[Request] = []
        for request in requests:
            if batch and sum(len(r.seeds) for r in (*batch, request)) > self._batch_size:
                yield batch
                batch = []
            batch.append(request)
        if batch:
            yield batch

    @torch.no_grad()
    def _sample_batch(self, requests: Sequence[Request]) -> list[list[Answer]]:
        longest = max(len(request.prompt) for request in requests)
        ids = torch.zeros(len(requests), longest, dtype=torch.int64, device=self._device)
        visible = torch.zeros_like(ids)
        for row, request in enumerate(requests):  # padded on the left
            ids[row, -len(request.prompt) :] = torch.tensor(request.prompt)
            visible[row, -len(request.prompt) :] = 1
        groups = [[_Draft(request, seed) for seed in request.seeds] for request in requests]
        # Each unfinished answer, and the row of the last forward pass that it continues.
        going = [(draft, row) for row, group in enumerate(groups) for draft in group]
        cache = DynamicCache()
        while going:
            positions = (visible.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self._model(
                input_ids=ids,
                attention_mask=visible,
                position_ids=positions,
                use_cache=True,
                logits_to_keep=1,
                **{self._cache_keyword: cache},
            )
            logits = output.logits[:, -1].float()
            going = [(draft, row) for draft, row in going if draft.extend(logits[row], self._ends)]
            rows = [row for _, row in going]
            if going and rows != list(range(len(ids))):
                cache.batch_select_indices(torch.tensor(rows, device=self._device))
                visible = visible[rows]
            ids = ids.new_tensor([[draft.tokens[-1]] for draft, _ in going])
            visible = torch.nn.functional.pad(visible, (0, 1), value=1)
            going = [(draft, row) for row, (draft, _) in enumerate(going)]
        return [[draft.answer() for draft in group] for group in groups]


class _Draft:
    def __init__(self, request: Request, seed: int) -> None:
        self._request, self._generator = request, torch.Generator().manual_seed(seed)
        self.tokens: list[int] = []
        self._log_probs: list[float] = []
        self._kept: list[list[int]] = []

    def extend(self, logits: Tensor, ends: frozenset[int]) -> bool:
        """Draw one token, and say whether the answer goes on."""
        request = self._request
        if request.temperature == 0:
            self.tokens.append(int(logits.argmax()))
        else:
            chances, ids = (logits / request.temperature).double().softmax(0), None
            if request.top_p < 1:
                chances, ids = chances.sort(descending=True, stable=True)
                count = int((chances.cumsum(0) - chances < request.top_p).sum())
                chances, ids = chances[:count], ids[:count]
                self._kept.append(ids.tolist())
            running = chances.cumsum(0)
            draw = torch.rand((), generator=self._generator, dtype=torch.float64).item()
            at = min(int((running <= draw * running[-1]).sum()), len(running) - 1)
            self.tokens.append(at if ids is None else int(ids[at]))
            self._log_probs.append((chances[at] / running[-1]).log().item())
        return self.tokens[-1] not in ends and len(self.tokens) < request.max_new_tokens

    def answer(self) -> Answer:
        return Answer(self.tokens, self._log_probs or None, self._kept or None)
