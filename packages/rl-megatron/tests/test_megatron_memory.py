"""What keeps a CPU rank small: the micro-batches' default, the heap, and the copy for undoing."""

import tempfile

import psutil
import pytest
import torch
import transformers
from megatron_fixtures import make_config, make_samples, on_ranks

from rl_megatron import Layout, Learner
from rl_megatron._batch.budget import micro_batch_tokens
from rl_megatron._dist import heap
from rl_megatron._families.hf_config import read_config
from rl_megatron._learner.learner import trained_network_of
from rl_megatron._run.undo import _Copy

SMOL = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def tokens(folder, shape, dtype="float32", longest=100, on_cpu=True, **layout):
    transformers.LlamaConfig(**shape).save_pretrained(folder)
    spec = read_config(folder, "--model", None)
    return micro_batch_tokens(spec, Layout(**layout), dtype, longest, on_cpu=on_cpu)


def test_a_small_model_gets_small_micro_batches_unless_something_needs_more(tmp_path):
    assert tokens(tmp_path, SMOL) == 512
    assert 512 < tokens(tmp_path, SMOL, "bfloat16") < 2048
    assert tokens(tmp_path, SMOL, longest=400) == 1200
    assert tokens(tmp_path, SMOL, longest=400, cp=2) == 600
    assert tokens(tmp_path, SMOL, longest=9000) == 2048
    assert tokens(tmp_path, SMOL, on_cpu=False) == 2048
    assert tokens(tmp_path, SMOL, recompute=True) == 2048
    assert tokens(tmp_path, SMOL | {"num_hidden_layers": 1}) == 2048
    assert tokens(tmp_path, {}) == 2048  # Llama's 7 billion parameters
    assert [tokens(tmp_path, SMOL, max_tokens=n) for n in (1, 9000)] == [1, 9000]


def test_zeros_take_no_memory_until_they_are_written():
    like = [torch.empty(size) for size in (3, 0, 50_000_001, 17)]
    before = psutil.Process().memory_info().rss
    zeros = heap.zeros_like(like)
    assert psutil.Process().memory_info().rss - before < 20e6
    assert [x.shape for x in zeros] == [x.shape for x in like]
    zeros[0].fill_(1)
    zeros[3].fill_(2)
    assert [x[:99].sum().item() + x[99:][-99:].sum().item() for x in zeros] == [3, 0, 0, 34]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the heap is left alone beside a GPU")
def test_a_discarded_buffer_gives_back_its_pages_and_spares_its_neighbours():
    memory = torch.ones(20_000_000).numpy()
    before = psutil.Process().memory_info().rss
    heap.discard(torch.from_numpy(memory[3:-3]).untyped_storage())
    assert before - psutil.Process().memory_info().rss > 70e6
    assert memory[:3].sum() == memory[-3:].sum() == 3


def train_with_and_without_releasing(config):
    found = []
    for releases in (False, True):
        learner = Learner(config)
        release = trained_network_of(learner).release_gradients if releases else lambda: None
        norms = []
        for _ in range(2):
            learner.forward_backward(make_samples(), lambda tokens: -tokens.scores)
            release()  # the gradient is still needed
            norms.append(learner.optimizer_step())
            release()
        found.append((norms, {name: tensor.cpu() for name, tensor in learner.weights()}))
    return found


def test_releasing_the_gradients_changes_no_step(tiny):
    config = make_config(tiny("llama"), {"distributed_optimizer": True}, exact=True)
    kept, released = on_ranks(train_with_and_without_releasing, config)[0]
    torch.testing.assert_close(released, kept, rtol=0, atol=0)


@pytest.mark.parametrize("is_full", [False, True])
def test_the_copy_for_undoing_outlasts_changes_and_a_full_disk(tmp_path, monkeypatch, is_full):
    if is_full:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    tensors = [torch.randn(size) for size in (5, 0, 100_000, 1)]
    expected = [x.clone() for x in tensors]
    copy = _Copy(tensors, tmp_path)
    for x in tensors:
        x.zero_()
    assert not list(tmp_path.iterdir())
    torch.testing.assert_close(list(copy), expected, rtol=0, atol=0)
    copy.close()
