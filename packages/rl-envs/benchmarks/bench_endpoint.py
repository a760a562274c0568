"""The endpoint's cost for each call of a long episode, and many agents at once.

The generator answers at once. The baseline is the same server library, rendering and encoding each
request whole. Both times include the client, a plain one that sends the whole conversation.
"""

import argparse
import asyncio
import time

import aiohttp
import openai
from aiohttp import web
from transformers import AutoTokenizer

from rl_envs import Answer, Chat, Prompt, Runner, Task

REPLY = "I will read the next page."
PAGE = "The quick brown fox jumps over the lazy dog. " * 10


def reader(turns):
    async def agent(base_url, api_key):
        messages = []
        async with aiohttp.ClientSession(headers={"x-api-key": api_key}) as session:
            for turn in range(turns):
                messages.append({"role": "user", "content": f"Page {turn}. {PAGE}"})
                body = {"messages": messages}
                async with session.post(f"{base_url}/chat/completions", json=body) as result:
                    messages.append((await result.json())["choices"][0]["message"])
        return 1.0

    return agent


async def play(tokenizer, agent, episodes, *, all_at_once=False):
    answer = Answer([*tokenizer.encode(REPLY), tokenizer.eos_token_id], stop_reason="end")
    barrier = asyncio.Barrier(episodes if all_at_once else 1)

    async def generate(tokens, seed, limit):
        await barrier.wait()
        return answer

    runner = Runner(Task(agent=agent), Chat(tokenizer, max_length=10**6))
    group = await runner.play(Prompt("Read."), generate, count=0, group_size=episodes)
    if {len(episode.segments) for episode in group} != {1}:
        raise RuntimeError("an episode is not one sequence")


async def encoding_whole(tokenizer, agent, episodes):
    answer = tokenizer.encode(REPLY)

    async def complete(request):
        messages = (await request.json())["messages"]
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        message = {"role": "assistant", "content": tokenizer.decode(answer)}
        return web.json_response({"choices": [{"message": message}]})

    app = web.Application()
    app.router.add_post("/chat/completions", complete)
    await (server := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{server.addresses[0][1]}"
    await asyncio.gather(*(agent(url, "key") for _ in range(episodes)))
    await server.cleanup()


async def with_openai(base_url, api_key):
    # Each client would otherwise load the certificates, which takes longer than all the rest.
    http_client = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False, timeout=600)
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client) as c:
        await c.chat.completions.create(model="m", messages=[{"role": "user", "content": PAGE}])
    return 1.0


def seconds(work, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        asyncio.run(work())
        times.append(time.process_time() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(parser.parse_args().model)
    tokenizer.model_max_length = 10**6
    for turns, episodes in (4, 64), (64, 4):
        agent = reader(turns)
        ours, whole = (
            1000 * seconds(lambda f=f, a=agent, n=episodes: f(tokenizer, a, n)) / turns / episodes
            for f in (play, encoding_whole)
        )
        print(f"{turns} turns: {ours:.2f} ms a call, against {whole:.2f}: {whole / ours:.1f}x")
    took = seconds(lambda: play(tokenizer, with_openai, 1024, all_at_once=True), repeats=1)
    print(f"1,024 agents on openai's client, all waiting for the model at once: {took:.1f} s")


if __name__ == "__main__":
    main()
