"""The endpoint's cost for each call of an episode, and many agents at once.

The generator answers at once. The baseline is the same server library, rendering and encoding each
request whole. Both times include the client, a plain one that sends the whole conversation.
"""

import asyncio
from functools import partial

import aiohttp
import openai
from aiohttp import web
from envs_timing import compare, main, page, play, tokenizer

from rl_envs import Task

REPLY = "I will read the next page."


def schema(number):
    fields = {f"field{n}": {"type": "string", "description": "What to look for."} for n in range(4)}
    parameters = {"type": "object", "properties": fields}
    function = {"name": f"tool{number}", "description": page(number), "parameters": parameters}
    return {"type": "function", "function": function}


async def reader(turns, tools, base_url, api_key, seed):
    messages = []
    body = {"messages": messages, "tools": list(map(schema, range(tools)))}
    async with aiohttp.ClientSession(headers={"x-api-key": api_key}) as session:
        for turn in range(turns):
            messages.append({"role": "user", "content": page(seed, turn)})
            async with session.post(f"{base_url}/chat/completions", json=body) as result:
                messages.append((await result.json())["choices"][0]["message"])
    return 1.0


async def with_openai(base_url, api_key, seed):
    # Each client would otherwise load the certificates, which takes longer than all the rest.
    http_client = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False, timeout=600)
    messages = [{"role": "user", "content": page(seed)}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client) as c:
        await c.chat.completions.create(model="m", messages=messages)
    return 1.0


def encoding_whole(agent, episodes):
    answer = tokenizer().encode(REPLY)

    async def complete(request):
        body = await request.json()
        # This model's template has no place for tools.
        system = [{"role": "system", "content": str(body["tools"])}] if body.get("tools") else []
        tokenizer().apply_chat_template(system + body["messages"], add_generation_prompt=True)
        message = {"role": "assistant", "content": tokenizer().decode(answer)}
        return web.json_response({"choices": [{"message": message}]})

    async def run():
        app = web.Application()
        app.router.add_post("/chat/completions", complete)
        await (server := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(server, "127.0.0.1", 0, backlog=4096).start()
        url = f"http://127.0.0.1:{server.addresses[0][1]}"
        await asyncio.gather(*(agent(url, "key", seed) for seed in range(episodes)))
        await server.cleanup()

    asyncio.run(run())


def beside_baseline(what, agent, episodes, turns, **options):
    ours = partial(play, Task(agent=agent), REPLY, episodes, turns, max_calls=turns)
    compare(what, ours, partial(encoding_whole, agent, episodes), per=episodes * turns, **options)


def calls():
    for turns, tools, episodes, repeats in (4, 0, 64, 5), (4, 20, 16, 3), (64, 0, 2, 2):
        what = f"a call, in episodes of {turns} turns with {tools} tools"
        beside_baseline(what, partial(reader, turns, tools), episodes, turns, repeats=repeats)


def many():
    beside_baseline("one of 1,024 agents on openai's client", with_openai, 1024, 1, repeats=1)


if __name__ == "__main__":
    main(__doc__, calls, many)
