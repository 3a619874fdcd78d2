"""The public prefixes' tokens, and the requests with which the server computes them."""

import logging
from array import array
from pathlib import Path
from typing import Any

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from kvguard.errors import PolicyError
from kvguard.policy import PublicPrefix
from kvguard.sglang import protocols
from kvguard.sglang.namespaces import enter_namespace
from kvguard.sglang.tree.pins import Pins

logger = logging.getLogger(__name__)


def tokenize(
    prefix: PublicPrefix, tokenizer: Any, chat_template: str | None, model_config: Any, page_size: int
) -> list[int]:
    where = f"public_prefixes.{prefix.name}"
    if prefix.token_ids is not None:
        tokens = list(prefix.token_ids)
    elif tokenizer is None:
        raise PolicyError(f"{where}: the server has no tokenizer, so give token_ids")
    elif prefix.system is not None:
        tokens = _system_tokens(where, prefix.system, tokenizer, chat_template)
    else:
        tokens = list(tokenizer.encode(prefix.text))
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


def _system_tokens(where: str, system: str, tokenizer: Any, chat_template: str | None) -> list[int]:
    """Return what all conversations with this system message begin with."""
    if chat_template is not None and not chat_template.endswith(".jinja"):
        raise PolicyError(f"{where}: `system` needs a Jinja chat template; with this one, give the text")
    template = None if chat_template is None else Path(chat_template).read_text(encoding="utf-8")
    if template is None and tokenizer.chat_template is None:
        raise PolicyError(f"{where}: the model has no chat template, so give text or token_ids")
    one, other = (
        tokenizer.encode(
            tokenizer.apply_chat_template(
                [{"role": "system", "content": system}, {"role": "user", "content": user}],
                chat_template=template,
                tokenize=False,
            ),
            add_special_tokens=False,
        )
        for user in ("a", "1")
    )
    return list(one[: next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)])


def warm_up_requests(pins: Pins, vocab_size: int) -> list[protocols.Req]:
    pins.warming = True
    reqs = []
    for number, prompt in enumerate(pins.missing()):
        params = SamplingParams(max_new_tokens=1, temperature=0)
        params.normalize(None)
        # Nobody waits for these requests. A generation model sends no output for them. An embedding model
        # does, and the HTTP process drops it because the id looks like a health check's.
        rid = f"{HEALTH_CHECK_RID_PREFIX}_kvguard_{pins.version}_{number}_public"
        req = Req(rid, "", array("q", prompt), params, vocab_size=vocab_size)
        req.logprob_start_len = -1
        req.finished_output = True
        enter_namespace(req, pins.public.namespace)
        reqs.append(req)
    return reqs
