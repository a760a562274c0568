"""A small tokenizer, chat templates in the manner of several families, and a scripted model."""

import asyncio
import functools
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from rl_envs import Answer, Chat, Prompt, Runner

SPECIAL = [
    *("<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<answer>", "</answer>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"),
]
ADDED = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Replies of tools share a user's turn. With DROPS, reasoning before the last user's turn goes.
_QWEN = """
{%- if tools %}<|im_start|>system
Call with <tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- set last = namespace(user=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
    {{- '\\n<tool_response>\\n' + m.content + '\\n</tool_response>' }}
    {{- '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- else %}
    {%- set old = DROPS and m.role == 'assistant' and loop.index < last.user %}
    {%- set text = m.content.split('</think>')[-1].lstrip() if old else m.content %}
    {{- '<|im_start|>' + m.role + '\\n' + text + '<|im_end|>\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n' }}{{ '<think></think>' if enable_thinking is false }}
{%- endif %}"""
QWEN2, QWEN3 = (_QWEN.replace("DROPS", drops) for drops in ("false", "true"))
LLAMA = """
{{- bos_token }}<|start_header_id|>system<|end_header_id|>
{{ strftime_now("%d %b %Y") if strftime_now is defined }} {{ tools | tojson if tools }}<|eot_id|>
{%- for m in messages %}
  {%- set role = 'ipython' if m.role == 'tool' else m.role %}
  {{- '<|start_header_id|>' + role + '<|end_header_id|>\\n' }}
  {{- m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot_id|>
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\\n' if add_generation_prompt }}"""


@functools.cache
def make_tokenizer(template=CHATML, *, around=None, metaspace=False):
    backend = Tokenizer(models.BPE())
    if metaspace:  # As SentencePiece, it puts a space before a text.
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["hello user assistant system guess again Wrong\n\n"], trainer)
    backend.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    if around:
        specials = [(token, backend.token_to_id(token)) for token in SPECIAL]
        backend.post_processor = processors.TemplateProcessing(around, special_tokens=specials)
    end = "<|eot_id|>" if template == LLAMA else "<|im_end|>"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=end, chat_template=template
    )


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def spelt(tokenizer, text):
    """One id a character: what a model may sample, and what encoding would never give."""
    return [token for character in text for token in ids(tokenizer, character)]


@dataclass(frozen=True)
class RichAnswer(Answer):
    routing: object = None


class Script:
    """Gives its replies in turn to each episode of a group of one, and notes what it was asked."""

    def __init__(self, tokenizer, *replies):
        self.tokenizer, self.replies, self.asked = tokenizer, replies, []

    async def __call__(self, tokens, seed, limit):
        reply = self.replies[len(self.asked) % len(self.replies)]
        self.asked.append((tokens, seed, limit))
        if isinstance(reply, str):
            reply = [*ids(self.tokenizer, reply), self.tokenizer.eos_token_id]
        turn, reason, reply = (
            len(self.asked),
            "length" if len(reply) > limit else "end",
            reply[:limit],
        )
        log_probs = [-turn - index / 100 for index in range(len(reply))]
        return RichAnswer(reply, log_probs, [[token] for token in reply], reason, 7, f"turn {turn}")

    @property
    def contexts(self):
        return [self.tokenizer.decode(tokens) for tokens, _, _ in self.asked]


def row(label="4", content="2+2?", **extra):
    return Prompt(content, label, extra, "p.jsonl:12")


def play(task, script, prompt=None, *, group_size=1, chat=None, count=0, **options):
    chat = Chat(script.tokenizer, **{"max_length": 4096, **(chat or {})})
    runner = Runner(task, chat, **options)
    runner.check([prompt or row()])
    return asyncio.run(runner.play(prompt or row(), script, count=count, group_size=group_size))
