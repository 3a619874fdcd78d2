"""Images on a real server, beside a stock one."""

import base64
import contextlib
import functools
import http.server
import io
import random
import threading
import types
import uuid

import pytest
from PIL import Image
from traffic import eventually, make_policy, started_together, together

from kvguard.policy import Policy
from kvguard.sglang.versions import IS_1_0
from kvguard.testing import Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

PAD = "<|image_pad|>"
SLOT = f"<|vision_start|>{PAD}<|vision_end|>"
PROMPT = SLOT + "Describe."
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}" + SLOT + "{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endif %}{% endfor %}"
)


def encoded(image, form="PNG"):
    file = io.BytesIO()
    image.save(file, form)
    return file.getvalue()


def inline(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def tiles(across, down, seed=0):
    """The same 16 tiles, whose patches come in the same order in any layout."""
    image, noise = Image.new("RGB", (28 * across, 28 * down)), random.Random(seed)
    for at in range(16):
        tile = Image.frombytes("RGB", (28, 28), noise.randbytes(28 * 28 * 3))
        image.paste(tile, (at % across * 28, at // across * 28))
    return inline(encoded(image))


class Origin(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Cookie"]))
        target = self.path.partition("?to=")[2]
        body = base64.b64decode(tiles(4, 4).partition(",")[2])
        if "bomb" in self.path:
            body = encoded(Image.new("1", (9000, 9000)))
        self.send_response(302 if target else 200)
        for name, value in {"Location": target, "Set-Cookie": "who=me", "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    model = tiny_model("vision")
    policy = make_policy(tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""})
    (template := policy.path.parent / "chat.jinja").write_text(TEMPLATE)
    flags = ("--allowed-media-domains", "127.0.0.1", "--chat-template", str(template))
    guarded = serve(model, *flags, policy=policy.path, faults=True)
    with started_together(guarded, serve(model, *flags)) as (server, stock):
        yield types.SimpleNamespace(server=server, stock=stock, policy=policy, **policy.tenant_keys)


@pytest.fixture
def origin():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Origin) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def media_setting(site, value):
    def write(text):
        site.policy.path.write_text(text)
        wanted = Policy.load(site.policy.path).fingerprint
        eventually(lambda: wanted in site.server.get("/kvguard/status", site.policy.admin_key).text)

    before = site.policy.path.read_text()
    others = [line for line in before.splitlines() if not line.startswith(("[limits]", "media ="))]
    write("\n".join([*others, "[limits]", f"media = {value}", ""]))
    try:
        yield
    finally:
        write(before)


def ask(server, key, image, prompt=PROMPT, **fields):
    body = greedy(prompt, 4) | {"image_data": image, "return_logprob": True}
    return server.post("/generate", key, body | fields)


def logprobs(response):
    return [entry[0] for entry in response.raise_for_status().json()["meta_info"]["output_token_logprobs"]]


def same(expected):
    return pytest.approx(expected, abs=1e-3)


def alone(site, image, prompt=PROMPT):
    site.stock.post("/flush_cache?timeout=10", None).raise_for_status()
    return logprobs(ask(site.stock, None, image, prompt))


def cold(site, image):
    """For images that stock confuses, even after a flush."""
    return logprobs(ask(site.server, site.acme, image, cache_salt=uuid.uuid4().hex))


@pytest.mark.skipif(IS_1_0, reason="this SGLang's hash covers the grid")
def test_stock_takes_one_layout_of_tiles_for_another(site):
    wide, tall = tiles(8, 2, 1), tiles(2, 8, 1)
    assert logprobs(ask(site.stock, None, wide, cache_salt="acme")) == same(cold(site, wide))
    assert logprobs(ask(site.stock, None, tall, cache_salt="globex")) != same(cold(site, tall))


def test_each_layout_of_tiles_gets_its_own_answer(site):
    for seed, second in enumerate([site.globex, site.acme], 2):
        images = [tiles(8, 2, seed), tiles(2, 8, seed)]
        Faults(site.server).gather(2)
        answers = together(
            functools.partial(ask, site.server, site.acme, images[0]),
            functools.partial(ask, site.server, second, images[1]),
        )
        assert [logprobs(answer) for answer in answers] == [same(cold(site, image)) for image in images]
    ask(site.server, site.acme, tiles(8, 2, 7)).raise_for_status()
    assert logprobs(ask(site.server, site.acme, tiles(2, 8, 7))) == same(alone(site, tiles(2, 8, 7)))


def test_an_image_still_hits_when_the_conversation_gains_another(site):
    first, second = tiles(4, 4, 11), tiles(8, 2, 12)
    ask(site.server, site.acme, first).raise_for_status()
    longer = ask(site.server, site.acme, [first, second], PROMPT + PROMPT)
    assert longer.json()["meta_info"]["cached_tokens"] >= 18
    assert logprobs(longer) == same(alone(site, [first, second], PROMPT + PROMPT))


def test_placeholders_that_do_not_match_harm_nobody(site):
    image, start, end, pad = tiles(4, 4), 49152, 49153, 49154
    truncated = inline(base64.b64decode(image.partition(",")[2])[:2000])
    refused = [
        (image, SLOT + PROMPT),
        (image, PROMPT + PAD),
        (image, PAD + PROMPT),
        (image, PAD),
        (image, PROMPT.replace(PAD, PAD * 2)),
        (image, [start, *[pad] * 16, end, 9]),
        (truncated, PROMPT),
        (inline(b"no image"), PROMPT),
        (inline(encoded(Image.new("RGB", (3000, 2)))), PROMPT),
    ]
    served = [
        ([image, image], PROMPT.replace(PAD, PAD * 2)),
        (None, PROMPT),
        (None, [start, pad, pad, end]),
        ([image, image], PROMPT),
        (image, "Describe."),
    ]
    for case in refused:
        assert ask(site.server, site.acme, *case).status_code == 400, case[1]
    for seed, case in enumerate(served, 20):
        Faults(site.server).gather(2)
        own, neighbour = together(
            functools.partial(ask, site.server, site.acme, *case),
            functools.partial(ask, site.server, site.globex, tiles(4, 4, seed)),
        )
        assert logprobs(own) == same(alone(site, *case)), case[1]
        assert logprobs(neighbour) == same(alone(site, tiles(4, 4, seed)))


def test_a_session_cannot_cut_through_its_image(site):
    session = site.server.post("/open_session", site.acme, {"capacity_of_str_len": 1000}).json()
    first = ask(site.server, site.acme, tiles(4, 4), session_params={"id": session}).json()["meta_info"]["id"]
    turn = {"id": session, "rid": first}
    assert ask(site.server, site.acme, None, "More.", session_params=turn).status_code == 200
    cut = ask(site.server, site.acme, None, "word " * 30, session_params=turn | {"offset": 5})
    assert cut.status_code == 400
    again = ask(site.server, site.acme, tiles(8, 2), session_params=turn)
    assert again.status_code == 200
    assert ask(site.server, site.acme, None, "Last.", session_params=turn).status_code == 200
    assert logprobs(ask(site.server, site.globex, tiles(4, 4))) == same(alone(site, tiles(4, 4)))


def test_a_clients_content_hash_is_ignored(site):
    def chat(image, **extra):
        content = [
            {"type": "image_url", "image_url": {"url": image, **extra}},
            {"type": "text", "text": "Hi"},
        ]
        body = {"model": "m", "messages": [{"role": "user", "content": content}], "temperature": 0}
        answer = site.server.post("/v1/chat/completions", site.acme, body | {"max_tokens": 6})
        return answer.raise_for_status().json()["choices"][0]["message"]["content"]

    images = [tiles(4, 4, 31), tiles(4, 4, 32)]
    claimed = [chat(image, content_hash="sha256:" + "ab" * 32) for image in images]
    assert claimed == [chat(image) for image in images] and claimed[0] != claimed[1]


def test_ordinary_images_pass_and_bombs_do_not(site):
    photo = encoded(Image.new("RGB", (640, 480), "teal"), "JPEG")
    assert ask(site.server, site.acme, base64.b64encode(photo).decode()).status_code == 200
    bomb = ask(site.server, site.acme, inline(encoded(Image.new("1", (12000, 12000)))))
    assert (bomb.status_code, "pixels" in bomb.text) == (400, True)
    samples = {"sampling_params": {"n": 2, "max_new_tokens": 2}}
    assert len(ask(site.server, site.acme, tiles(4, 4), **samples).raise_for_status().json()) == 2


def test_urls_and_redirects_stay_within_the_allowed_prefixes(site, origin, tmp_path):
    def status(source):
        return ask(site.server, site.acme, source).status_code

    with media_setting(site, f'["{origin.url}/public"]'):
        fetched = ask(site.server, site.acme, f"{origin.url}/public/hop?to=/public/a.png")
        assert logprobs(fetched) == same(alone(site, tiles(4, 4)))
        origin.seen.clear()
        assert status(f"{origin.url}/public/bomb.png") == 400
        assert origin.seen == [("/public/bomb.png", None)]
        for path in ("/private/a.png", "/public/../private/a.png", "/public/hop?to=/private/a.png"):
            assert status(origin.url + path) == 400
        assert not [path for path, _ in origin.seen if path.startswith("/private")]
    (file := tmp_path / "a.png").write_bytes(encoded(Image.new("RGB", (56, 56))))
    with media_setting(site, '"inline"'):
        origin.seen.clear()
        assert [status(s) for s in (f"{origin.url}/a.png", str(file), tiles(4, 4))] == [400, 400, 200]
        question = {"type": "noul", "instructions": "Is it red?"}
        body = {"model": "m", "state": "x", "questions": {"q": question}, "images": [f"{origin.url}/a.png"]}
        assert "inline" in site.server.post("/v1/systemone", site.acme, body).text
        assert not origin.seen
    with media_setting(site, '"any"'):
        assert status(f"{origin.url}/private/a.png") == 200
        assert status(str(file)) == ask(site.stock, None, str(file)).status_code
