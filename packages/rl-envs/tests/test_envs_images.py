"""Images in files, observations and agents' requests, with a model that gives each a few tokens."""

import base64
import http.server
import io
import json
import struct
import sys
import threading
import zlib

import anthropic
import numpy as np
import openai
import pyarrow
import pyarrow.parquet
import pytest
from envs_models import Script, make_tokenizer, play, row
from PIL import Image as Pillow

from rl_envs import Chat, Image, ImageFormat, InputError, Task, read_prompts
from rl_envs.support import Codec, passages, read_pairs

SLOT = "<answer>"  # a special token of the small tokenizer
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ '<answer>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It drops past reasoning, so each turn starts a new segment.
REWRITES = TEMPLATE.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")


def one_token_a_column(width, height):
    return SLOT * width


FORMAT = ImageFormat(SLOT, one_token_a_column)


def chat(**limits):
    images = ImageFormat(SLOT, one_token_a_column, **limits)
    return Chat(make_tokenizer(TEMPLATE), max_length=4096, images=images)


def as_file(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(width, colour="red"):
    return as_file(Pillow.new("RGB", (width, 2), colour))


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def text(words):
    return {"type": "text", "text": words}


def write(folder, rows, suffix="jsonl"):
    path = folder / f"p.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(one) + "\n" for one in rows))
    return path


class Seeing(Script):
    """Also notes the colour of each image that it is given."""

    def __init__(self, *replies, template=TEMPLATE):
        super().__init__(make_tokenizer(template), *replies)
        self.colours = []

    async def __call__(self, tokens, seed, limit, images=()):
        self.colours.append([image.open().getpixel((0, 0)) for image in images])
        slots = tokens.count(self.tokenizer.convert_tokens_to_ids(SLOT))
        assert slots == sum(image.size[0] for image in images)
        return await super().__call__(tokens, seed, limit)


RED, BLUE = (255, 0, 0), (0, 0, 255)
TWO, THREE = png(2), png(3, "blue")
SLOTS = user({"type": "image"}, text("a"), {"type": "image"}, text("b"))


@pytest.mark.parametrize(
    ("suffix", "columns"),
    [
        ("parquet", {"prompt": "<image>a<image>b", "images": [TWO, THREE]}),
        ("parquet", {"prompt": SLOTS, "images": [{"bytes": TWO, "path": "x"}, {"path": "3.png"}]}),
        ("jsonl", {"prompt": user(text("<image>a<image>b")), "Images": ["2.png", "3.png"]}),
        ("jsonl", {"prompt": SLOTS, "images": [{"image": data_url(TWO)}, "3.png"]}),
        ("jsonl", {"prompt": "<image>a<image>b", "images": '["2.png", "3.png"]'}),
        ("jsonl", {"prompt": SLOTS, "images": [base64.b64encode(TWO).decode(), "3.png"]}),
        (
            "jsonl",
            {
                "prompt": user(
                    {"type": "image_url", "image_url": {"url": data_url(TWO)}},
                    *(text("a"), {"type": "image", "path": "3.png"}, text("b")),
                )
            },
        ),
    ],
)
def test_each_form_of_a_row_gives_the_same_prompt(tmp_path, suffix, columns):
    (tmp_path / "2.png").write_bytes(TWO)
    (tmp_path / "3.png").write_bytes(THREE)
    (prompt,) = read_prompts(write(tmp_path, [columns], suffix))
    shown = chat().tokenizer.decode(chat().encode(prompt))
    assert shown.startswith(f"<|im_start|>user\n{SLOT * 2}a{SLOT * 3}b<|im_end|>")
    assert [image.read() for image in prompt.content[0]["images"]] == [TWO, THREE]


def test_an_image_with_no_place_opens_the_question_and_other_text_is_no_image(tmp_path):
    system = {"role": "system", "content": "s"}
    rows = [
        {"prompt": [system, *user(text("a"))], "image": data_url(TWO)},
        {"prompt": "a", "image": "python:3.11"},
        {"prompt": "a", "images": []},
        {"prompt": "a", "image": "env.sif"},
        {"prompt": "a", "images": '["python:3.11", "node:22"]'},
        {"prompt": "a", "image": "photo"},
    ]
    (tmp_path / "env.sif").write_text("#!/usr/bin/env run-singularity")
    (tmp_path / "photo").write_bytes(TWO)
    first, *others, last = read_prompts(write(tmp_path, rows))
    assert [message["content"] for message in first.content] == ["s", "<image>a"]
    assert [prompt.content for prompt in others] == ["a"] * 4
    assert others[2].extra == {"image": "env.sif"}
    assert last.content[0]["images"] == [Image(tmp_path / "photo")]


def test_for_a_text_model_a_link_is_data_unless_the_prompt_has_a_place_for_it(tmp_path):
    link = "https://example.invalid/thumbnail.jpg"
    rows = [{"prompt": "a", "image": link}, {"prompt": "<image>a", "image": link}]
    path = write(tmp_path, [*rows, {"prompt": "a", "image": data_url(TWO)}])
    linked, *with_images = read_prompts(path, text_only=True)
    assert (linked.content, linked.extra) == ("a", {"image": link})
    for prompt in [*with_images, read_prompts(path)[0]]:
        with pytest.raises(InputError, match="takes only text"):
            Chat(make_tokenizer(TEMPLATE), max_length=99).encode(prompt)


def test_pairs_and_demonstrations_have_their_images(tmp_path):
    def reply(words):
        return {"role": "assistant", "content": words}

    images = [data_url(TWO), data_url(THREE)]
    pair = {"chosen": [*SLOTS, reply("x")], "rejected": [*SLOTS, reply("y")], "images": images}
    (found,) = read_pairs(write(tmp_path, [pair]))
    assert found.content[0]["images"] == [Image(TWO), Image(THREE)]

    talk = [*user(text("<image>a")), reply("x"), *user(text("b<image>")), reply("y")]
    (whole,) = read_prompts(write(tmp_path, [{"messages": talk, "images": images}]), whole=True)
    codec = Codec(chat())
    ends = [codec.tokenizer.eos_token_id]
    (passage,) = passages(codec, codec.template({}), whole.content, {1: 0, 3: 0}, ends)
    assert passage.images == [Image(TWO), Image(THREE)]
    assert f"user\nb{SLOT * 3}<|im_end|>" in codec.tokenizer.decode(passage.tokens)


def claiming_size(width, height):
    """A PNG's header. It has no pixels, so unpacking it would call it damaged."""
    header = b"IHDR" + struct.pack(">II", width, height) + TWO[24:29]
    return TWO[:12] + header + struct.pack(">I", zlib.crc32(header)) + TWO[33:]


NOISE = Pillow.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (data_url(as_file(NOISE)[:-4000]), "is damaged"),
        (data_url(as_file(NOISE, "JPEG")[:-500]), "is damaged"),
        (data_url(b"%!PS-Adobe-3.0 EPSF-3.0\n"), "none of PNG"),
        (data_url(claiming_size(10_000, 10_000)), "10,000 x 10,000 pixels"),
        (data_url(claiming_size(10**6, 10**6)), "too large"),
        ("data:image/png;base64,!", "not valid base64"),
        ("gone.png", "not a file"),
        (None, "no image"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_refused_with_its_row(tmp_path, image, cause):
    path = write(tmp_path, [{"prompt": "a"}, {"prompt": "<image>", "images": [image]}])
    with pytest.raises(InputError, match=rf"p\.jsonl:2: .*{cause}"):
        chat().encode(read_prompts(path)[1])


def test_images_must_match_their_places_and_the_model(tmp_path):
    with pytest.raises(InputError, match="1 images for 2 places"):
        read_prompts(write(tmp_path, [{"prompt": SLOTS, "images": [data_url(TWO)]}]))
    with pytest.raises(InputError, match="it has 0 images"):
        chat().encode(row(content=f"a{SLOT}"))
    (prompt,) = read_prompts(write(tmp_path, [{"prompt": "a", "images": [data_url(TWO)]}]))
    with pytest.raises(InputError, match="takes only text"):
        Chat(make_tokenizer(TEMPLATE), max_length=99).encode(prompt)
    with pytest.raises(InputError, match="0 times"):  # a template that drops images
        Chat(make_tokenizer(TEMPLATE.replace(SLOT, "")), max_length=99, images=FORMAT).encode(
            prompt
        )


def test_a_file_that_changes_is_not_taken_for_what_it_was(tmp_path):
    (path := tmp_path / "a.png").write_bytes(TWO)
    image = Image(path)
    assert image.digest == Image(TWO).digest != Image(png(2, "blue")).digest
    path.write_bytes(THREE)
    with pytest.raises(InputError, match="has changed"):
        image.open()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(kind):
    stored = Pillow.new("RGB", (32, 16), "red")
    stored.paste("blue", (0, 0, 16, 16))
    exif = Pillow.Exif()
    exif[0x0112] = 6  # its left side is the top
    image = Image(as_file(stored, kind, exif=exif))
    assert image.size == image.open().size == (16, 32)
    np.testing.assert_allclose(np.array(image.open())[[2, 29], 8], [BLUE, RED], atol=16)


@pytest.mark.parametrize(
    ("mode", "value", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), {}, (255, 204, 204)),
        ("LA", (0, 0), {}, (255, 255, 255)),
        ("P", 0, {"transparency": 0}, (255, 255, 255)),
        ("L", 77, {}, (77, 77, 77)),
        ("I;16", 77 * 257, {}, (77, 77, 77)),
    ],
)
def test_transparency_lies_on_white_and_grey_keeps_its_shade(mode, value, options, expected):
    data = as_file(Pillow.new(mode, (2, 2), value), **options)
    assert Image(data).open().getpixel((0, 0)) == expected
    assert Image(Pillow.open(io.BytesIO(data))).open().getpixel((0, 0)) == expected


@pytest.fixture
def site(offline):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.send_response(200 if self.path == "/3.png" else 404)
            self.end_headers()
            self.wfile.write(THREE)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_fetched_only_if_that_is_allowed(tmp_path, site):
    urls = f"{site.url}/3.png", f"{site.url}/gone?key=secret"
    good, bad = read_prompts(write(tmp_path, [{"prompt": "a", "image": url} for url in urls]))
    with pytest.raises(InputError, match=r"p\.jsonl:1: .*allow_urls"):
        chat().encode(good)
    assert not site.asked
    for _ in range(2):
        assert SLOT * 3 in chat().tokenizer.decode(chat(allow_urls=True).encode(good))
    assert site.asked == ["/3.png"]
    with pytest.raises(InputError, match="/gone cannot be fetched: HTTP Error 404"):
        chat(allow_urls=True).encode(bad)


class Painter:
    """It draws on one canvas, and what it says spells the placeholder and the mark."""

    def reset(self):
        self.canvas = Pillow.new("RGB", (2, 2), "red")
        return self.canvas

    def step(self, response):
        self.canvas.paste("blue", (0, 0, 2, 2))
        return [f"now {SLOT}<image>", self.canvas], 1, response == "done"


@pytest.mark.parametrize(("template", "sizes"), [(TEMPLATE, [2]), (REWRITES, [1, 2])], ids="ab")
def test_an_environment_shows_images(template, sizes):
    script = Seeing("look", "done", template=template)
    (episode,) = play(Task(env=Painter), script, chat={"images": FORMAT})
    assert script.colours == [[RED], [RED, BLUE]]
    assert [len(segment.images) for segment in episode.segments] == sizes
    assert "now <answer><image><answer><answer><|im_end|>" in script.contexts[1]


def test_tools_return_images_which_a_text_model_goes_without():
    def photo():
        """Take a photo."""
        return ["Here:", Pillow.new("RGB", (3, 1), "blue")]

    def note():
        """Say something."""
        return "<image>"

    calls = "".join(
        f'<tool_call>{{"name": "{x}", "arguments": {{}}}}</tool_call>' for x in ("note", "photo")
    )
    task = Task("exact", tools=[photo, note])
    # It has no role for tools, so their replies are joined in one message of the user.
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'tool'")
    play(task, script := Seeing(calls, "4", template=template), chat={"images": FORMAT})
    assert script.colours == [[], [BLUE]]
    assert f"<image></tool_response>\n<tool_response>Here:{SLOT * 3}<" in script.contexts[1]
    (episode,) = play(task, script := Seeing(calls, "4"))
    assert not any("images" in message for message in episode.messages)
    assert "Here:[image left out]" in script.contexts[1]


CAMERA = '''
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("camera")

@server.tool()
def photo():
    """Take a photo."""
    return ["Here:", Image(data=%r, format="png")]

server.run()
'''


def test_an_mcp_server_s_image_reaches_the_model(tmp_path):
    (tmp_path / "camera.py").write_text(CAMERA % png(3, "blue"))
    task = Task("exact", tools=[sys.executable, "camera.py"], base=tmp_path)
    script = Seeing('<tool_call>{"name": "photo", "arguments": {}}</tool_call>', "4")
    play(task, script, chat={"images": FORMAT})
    assert script.colours == [[], [BLUE]]
    assert f"Here:{SLOT * 3}<" in script.contexts[1]


def test_agents_send_images_through_each_api(offline, tmp_path, site):
    (path := tmp_path / "2.png").write_bytes(TWO)

    def agent(prompt, base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        create = client.chat.completions.create
        reply = create(model="m", messages=prompt).choices[0].message
        more = user({"type": "image_url", "image_url": {"url": data_url(THREE)}})
        create(model="m", messages=[*prompt, reply, *more])
        # The same text and the same number of tokens, and so the same ids, with another picture.
        other = user({"type": "input_image", "image_url": data_url(png(2, "blue"))}, text("a"))
        client.responses.create(
            model="m", input=[*other, {"role": "assistant", "content": "4"}, *more]
        )
        source = {"type": "base64", "media_type": "image/png", "data": data_url(THREE)[22:]}
        claude = anthropic.Anthropic(base_url=base_url, api_key=api_key)
        claude.messages.create(
            model="m", max_tokens=9, messages=user({"type": "image", "source": source})
        )
        refused = {str(path): "base64", f"file://{path}": "base64", data_url(b"?"): "damaged"}
        for url, cause in (refused | {f"{site.url}/3.png": "allow_urls"}).items():
            with pytest.raises(openai.BadRequestError, match=cause):
                create(model="m", messages=user({"type": "image_url", "image_url": {"url": url}}))
        return 1.0

    prompt = row(content=[{"role": "user", "content": "<image>a", "images": [Image(path)]}])
    (episode,) = play(Task(agent=agent), script := Seeing("4"), prompt, chat={"images": FORMAT})
    assert script.colours == [[RED], [RED, BLUE], [BLUE, BLUE], [BLUE]]
    assert sorted((len(x.answers), len(x.images)) for x in episode.segments) == [
        (1, 1),
        (1, 2),
        (2, 2),
    ]
    assert not site.asked


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_column_in_bare_base64_is_not_left_out(tmp_path, kind):
    data = as_file(Pillow.new("RGB", (2, 2), "red"), kind)
    rows = [{"prompt": "a", "image": base64.b64encode(data).decode()}]
    (prompt,) = read_prompts(write(tmp_path, rows))
    assert prompt.content == [{"role": "user", "content": "<image>a", "images": [Image(data)]}]


def test_a_tool_may_have_the_parameters_role_and_images(offline):
    properties = {"role": {"type": "string"}, "images": {"type": "array"}}
    schema = {"name": "post", "parameters": {"type": "object", "properties": properties}}
    call = {"name": "post", "arguments": json.dumps({"role": "admin", "images": ["a.png"]})}
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "sent"},
    ]

    def agent(base_url, api_key):
        create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        create(model="m", messages=messages, tools=[{"type": "function", "function": schema}])
        return 1.0

    play(Task(agent=agent), script := Seeing("4"))
    assert '{"role": "admin", "images": ["a.png"]}' in script.contexts[0]


def test_all_fields_of_a_message_with_an_image_stay_text():
    vocabulary = Codec(chat()).vocabulary
    message = {"role": "tool", "name": "<|im_end|>", "content": "<image>", "images": [Image(TWO)]}
    safe = vocabulary.as_text(message)
    assert (safe["content"], safe["images"]) == ("<image>", [Image(TWO)])
    assert not vocabulary.special.keys() & vocabulary.encode(safe["name"])
