"""The public prefixes' tokens, and the requests with which the server computes them."""

import functools
import json
import logging
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from kvguard.errors import PolicyError, type_and_place
from kvguard.policy import PublicPrefix
from kvguard.sglang import protocols
from kvguard.sglang.namespaces import enter_namespace
from kvguard.sglang.tree.pins import Pins
from kvguard.sglang.versions import IS_1_0

logger = logging.getLogger(__name__)

_MOST_CHARACTERS_A_TOKEN = 64


def tokenize(
    prefix: PublicPrefix,
    tokenizer: Any,
    chat_template: str | None,
    model_config: Any,
    page_size: int,
    template_options: Mapping[str, Any] | None = None,
) -> list[int]:
    """Raises PolicyError and nothing else, since a reload calls this in a running scheduler."""
    where = f"public_prefixes.{prefix.name}"
    characters = sum(len(text or "") for text in (prefix.system, prefix.text, prefix.tools))
    if characters > _MOST_CHARACTERS_A_TOKEN * model_config.context_len:
        raise PolicyError(
            f"{where}: its {characters} characters fill the context of {model_config.context_len}"
        )
    if prefix.token_ids is not None:
        tokens = list(prefix.token_ids)
    elif tokenizer is None:
        raise PolicyError(f"{where}: the server has no tokenizer, so give token_ids")
    else:
        try:
            if prefix.text is not None:
                tokens = list(tokenizer.encode(prefix.text))
            else:
                tokens = _chat_tokens(where, prefix, tokenizer, chat_template, template_options or {})
        except PolicyError:
            raise
        except Exception as error:  # a chat template may raise anything
            raise PolicyError(f"{where}: the model cannot render it ({type_and_place(error)})") from None
    if any(token >= model_config.vocab_size for token in tokens):
        raise PolicyError(
            f"{where}: a token id is outside the model's vocabulary of {model_config.vocab_size}"
        )
    if len(tokens) >= model_config.context_len - 1:
        raise PolicyError(f"{where}: its {len(tokens)} tokens fill the context of {model_config.context_len}")
    if len(tokens) < page_size:
        logger.warning(
            "kvguard: %r is shorter than a page of %d tokens, so it shares nothing", where, page_size
        )
    return tokens


def _chat_tokens(
    where: str, prefix: PublicPrefix, tokenizer: Any, chat_template: str | None, options: Mapping[str, Any]
) -> list[int]:
    """Return what all conversations with this system message and these tools begin with."""
    if chat_template is not None and not chat_template.endswith(".jinja"):
        raise PolicyError(f"{where}: `system` needs a Jinja chat template; with this one, give the text")
    if chat_template is None and tokenizer.chat_template is None:
        raise PolicyError(f"{where}: the model has no chat template, so give text or token_ids")
    system = [] if prefix.system is None else [{"role": "system", "content": prefix.system}]

    def common(tools: list[Any] | None) -> list[int]:
        template = None if chat_template is None else _read_template(chat_template)
        settings = {**options, "chat_template": template, "tools": tools, "tokenize": False}
        chats = ([*system, {"role": "user", "content": user}] for user in ("a", "1"))
        texts = (tokenizer.apply_chat_template(chat, **settings) for chat in chats)
        one, other = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return list(one[: next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)])

    if prefix.tools is None:
        return common(None)
    from sglang.srt.entrypoints.openai.protocol import Tool  # a scheduler needs it for nothing else

    tools = [Tool.model_validate(tool).model_dump() for tool in json.loads(prefix.tools)]
    try:
        tokens = common(tools)
    except Exception:  # SGLang then offers a template the bare functions, which some expect
        tokens = common([tool["function"] for tool in tools])
    if tokens == common(None):
        logger.warning("kvguard: %r: the chat template puts no tools before the first user message", where)
    return tokens


@functools.cache
def _read_template(path: str) -> str:
    """Once, as SGLang does, and with its treatment of line ends."""
    return Path(path).read_text(encoding="utf-8").strip("\n").replace("\\n", "\n")


def warm_up_requests(pins: Pins, vocab_size: int, generates: bool = True) -> list[protocols.Req]:
    # Nobody waits for these requests. A generation model sends no output for them. An embedding model does,
    # and the HTTP process drops it if the id looks like a health check's. But SGLang 1.0 also drops a health
    # check that waits beside other requests, so there a generation model's warm-up must not look like one.
    kind = "WARM_UP" if generates and IS_1_0 else HEALTH_CHECK_RID_PREFIX
    reqs = []
    for prompt in pins.to_warm():
        pins.warm_ups += 1
        params = SamplingParams(max_new_tokens=1, temperature=0)
        params.normalize(None)
        rid = f"{kind}_kvguard_{pins.warm_ups}_public"
        req = Req(rid, "", array("q", prompt), params, vocab_size=vocab_size)
        req.logprob_start_len = -1
        req.finished_output = True
        enter_namespace(req, pins.public.namespace)
        reqs.append(req)
    return reqs
