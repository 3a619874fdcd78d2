"""What a tenant sends. A script is a few calls in a row; a round's scripts run at the same time."""

from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st

from kvguard.serving.routes import ROUTES
from kvguard.testing.fuzz.edges import IMAGE_MARKER, OWN, Schema, Strategy, Values, images, mostly, sentences

MODEL = "fuzzed"

_EMBEDS = ("/encode", "/classify", "/v1/embeddings", "/v1/classify", "/v1/rerank", "/v2/embed")
_BUSIEST = ("/generate", "/generate", "/generate", "/v1/completions", "/v1/chat/completions")
"""These reach the most of the scheduler, and are drawn more often."""


@dataclass(frozen=True)
class Call:
    path: str
    body: Any = None
    method: str = "POST"


Script = list[Call]


class Scripts:
    def __init__(self, document: Schema, vocabulary: int, generates: bool, sees: bool) -> None:
        self._values = values = Values(document, vocabulary)
        self._generates, self._sees = generates, sees
        self._paths = {
            path: methods
            for path, methods in document["paths"].items()
            if path in ROUTES and ROUTES[path].access == "tenant"
        }
        self._prompt = mostly(sentences(), st.just(""))
        self._tokens = mostly(st.lists(st.integers(3, 999), min_size=1, max_size=40), st.builds(list))
        self._sampling = st.tuples(st.integers(0, 4), values.some_of(values.sampling, 3)).map(
            lambda drawn: {"temperature": 0, "max_new_tokens": drawn[0]} | drawn[1]
        )

    def of_sender(self) -> st.SearchStrategy[Script]:
        served = [path for path in self._paths if ROUTES[path].runs_model and self._suits(path)]
        paths = [*(_BUSIEST if self._generates else _EMBEDS[:1]) * 5, *served * 2, *self._paths]
        calls = {path: self._call(path) for path in self._paths}
        one = st.sampled_from(paths).flatmap(calls.__getitem__).map(lambda call: [call])
        return mostly(one, self._session() | self._stored()) if self._generates else one

    def of_neighbour(self) -> st.SearchStrategy[Script]:
        """Well-formed requests, whose replies hold as much as can be asked for."""
        path = "/generate" if self._generates else "/encode"
        wishes: list[Schema] = [{}]
        if self._generates:
            asked: list[Schema] = [
                {"logprob_start_len": 0, "top_logprobs_num": 2},
                {"token_ids_logprob": [5]},
                {},
            ]
            wishes = [{}, {"return_hidden_states": True}, *({"return_logprob": True, **a} for a in asked)]
        greedy = {"sampling_params": {"temperature": 0, "max_new_tokens": 3}}
        prompts = [{"text": f"The secret of room {n} is " + "very " * 9 * n} for n in range(4)]
        prompt = st.sampled_from(prompts)
        if self._sees:
            prompt |= images().map(lambda url: {"text": IMAGE_MARKER + "Describe.", "image_data": url})
        return st.builds(lambda a, b: [Call(path, a | b | greedy)], prompt, st.sampled_from(wishes))

    def _suits(self, path: str) -> bool:
        return (path in _EMBEDS) != self._generates

    def _call(self, path: str) -> st.SearchStrategy[Call]:
        """A request that the route would serve, with a few of its fields then drawn anew."""
        if "post" not in self._paths[path] or "{" in path:
            filled = path.partition("{")[0] + OWN + path.partition("}")[2] if "{" in path else path
            return st.just(Call(filled, None, next(iter(self._paths[path])).upper()))
        return st.builds(lambda a, b: Call(path, a | b), self._plain(path), self._changes(path, 3))

    def _changes(self, path: str, most: int) -> Strategy:
        path = "/v1/chat/completions" if path == "/invocations" else path
        content: Schema = self._paths[path]["post"].get("requestBody", {}).get("content", {})
        schema: Schema = next((form["schema"] for form in content.values()), {})
        return self._values.some_of(self._values.properties(schema), most)

    def _plain(self, path: str) -> Strategy:
        text, tokens, new = self._prompt, self._tokens, st.integers(1, 4)
        texts = text | st.lists(text, min_size=1, max_size=3)
        prompts = texts | tokens | st.lists(tokens, min_size=1, max_size=3)
        content = text
        native = _object(text=texts) | _object(input_ids=tokens | st.lists(tokens, min_size=1, max_size=3))
        if self._sees:
            pictured = text.map(IMAGE_MARKER.__add__)
            native = mostly(_object(text=pictured, image_data=images()), native, one_in=3)
            part = _object(type="image_url", image_url=_object(url=images()))
            content |= st.lists(part | _object(type="text", text=text), min_size=1, max_size=3)
        chat = _object(role="user", content=content).map(lambda message: [message])
        greedy = {"model": MODEL, "temperature": 0, "stream": mostly(st.just(False), st.just(True), 4)}
        ollama = {"model": MODEL, "options": _object(temperature=0, num_predict=new)}
        logprobs = _object(
            return_logprob=True, logprob_start_len=st.integers(-1, 1), top_logprobs_num=st.integers(0, 3)
        )
        generate = _merged(native, _object(sampling_params=self._sampling), st.builds(dict) | logprobs)
        question = {"id": "q", "type": "yes_no", "question": "Is it red?"}
        known = {
            "/generate": generate,
            "/encode": native,
            "/classify": native,
            "/vertex_generate": _object(
                instances=st.lists(_object(text=text), min_size=1, max_size=3),
                parameters=_merged(_object(sampling_params=self._sampling), self._changes("/generate", 2)),
            ),
            "/v1/completions": _merged(
                _object(prompt=prompts, max_tokens=new, **greedy),
                st.builds(dict) | _object(logprobs=st.integers(0, 3), echo=st.booleans()),
            ),
            "/v1/responses": _object(input=text, max_output_tokens=st.integers(3, 6), **greedy),
            "/api/chat": _object(messages=chat, stream=greedy["stream"], **ollama),
            "/api/generate": _object(prompt=text, stream=greedy["stream"], **ollama),
            "/v1/score": _object(query=text, items=texts, label_token_ids=[9, 10]),
            "/v1/decisions": _object(input=text, questions=[question]),
            "/v1/systemone": _object(
                model=MODEL, state=text, questions={"q": {"type": "noul", "instructions": "Red?"}}
            ),
            "/v1/rerank": _object(query=text, documents=st.lists(text, max_size=3)),
            "/v2/embed": _object(texts=st.lists(text, max_size=3), embedding_types=["float"]),
            "/v1/tokenize": _object(prompt=texts),
            "/v1/detokenize": _object(tokens=tokens),
            "/v1/messages/count_tokens": _object(model=MODEL, messages=chat),
            "/open_session": _object(capacity_of_str_len=0, session_id=OWN, timeout=1),
            "/close_session": _object(session_id=OWN),
            "/abort_request": _object(rid=OWN),
            **dict.fromkeys(("/v1/embeddings", "/v1/classify"), _object(model=MODEL, input=prompts)),
            **dict.fromkeys(
                ("/v1/chat/completions", "/invocations", "/v1/messages"),
                _object(messages=chat, max_tokens=new, **greedy),
            ),
        }
        return known.get(path, _object(model=MODEL))

    def _session(self) -> st.SearchStrategy[Script]:
        """Turns that continue, replace or cut any earlier turn, or one that does not exist."""
        values = self._values
        others = {name: schema for name, schema in values.session.items() if name not in ("id", "rid")}
        parent = st.sampled_from([None, f"{OWN}-0", f"{OWN}-0", f"{OWN}-1"])
        params = _merged(_object(id=OWN, rid=parent), values.some_of(others, 2))
        turn = _merged(self._plain("/generate"), _object(session_params=params))

        def script(turns: list[dict[str, Any]], closed_at: int) -> Script:
            calls = [Call("/generate", body | {"rid": f"{OWN}-{n}"}) for n, body in enumerate(turns)]
            calls.insert(closed_at, Call("/close_session", {"session_id": OWN}))
            return [Call("/open_session", {"capacity_of_str_len": 0, "session_id": OWN}), *calls]

        return st.builds(script, st.lists(turn, min_size=2, max_size=4), st.sampled_from([4, 4, 4, 1]))

    def _stored(self) -> st.SearchStrategy[Script]:
        first = _merged(self._plain("/v1/responses"), _object(request_id=f"resp_{OWN}"))
        next_ = _merged(self._plain("/v1/responses"), _object(previous_response_id=f"resp_{OWN}"))
        stored = f"/v1/responses/resp_{OWN}"
        between = st.sampled_from([Call(stored, None, "GET"), Call(f"{stored}/cancel")])
        return st.builds(
            lambda a, call, b: [Call("/v1/responses", a), call, Call("/v1/responses", b)],
            *(first, between, next_),
        )


def _object(**fields: Any) -> Strategy:
    return st.fixed_dictionaries(
        {name: v if isinstance(v, st.SearchStrategy) else st.just(v) for name, v in fields.items()}
    )


def _merged(*objects: Strategy) -> Strategy:
    return st.tuples(*objects).map(lambda parts: {name: v for part in parts for name, v in part.items()})
