"""A user's generator, whose answers depend on every bit of the weights that it was given."""

import math
import random
import zlib

import torch
from pair_inputs import IDS, ODDS

from rl_megatron import Answer, Generator

_ODDS = {IDS[word]: odds for word, odds in ODDS.items()}


class Hashing(Generator):
    async def load_weights(self, weights, version):
        as_bytes = ((name, x.cpu().contiguous().flatten().view(torch.uint8)) for name, x in weights)
        self.checksums = sorted((name, zlib.crc32(x.numpy())) for name, x in as_bytes)

    async def generate(self, request):
        return [self.draw(request, seed) for seed in request.seeds]

    def draw(self, request, seed):
        draw = random.Random(repr((self.checksums, seed, list(request.prompt))))
        tokens = []
        while len(tokens) < request.max_new_tokens and IDS["</s>"] not in tokens:
            tokens += draw.choices(list(_ODDS), list(_ODDS.values()))
        kept_ids = [sorted(_ODDS)] * len(tokens) if request.top_k else None
        return Answer(tokens, [math.log(_ODDS[token]) for token in tokens], kept_ids)
