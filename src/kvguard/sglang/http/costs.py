"""What one request may cost once SGLang has copied it for each of its prompts and samples.

Each value may be in range and their product still take gigabytes, or hold the scheduler for minutes.
"""

from typing import Any

from kvguard.serving.bounds.prompts import MAX_EXPANDED_CHARACTERS
from kvguard.sglang.http.refusals import Refusal

MAX_PROMPT_TOKENS = 2**25
MAX_OPTION_ENTRIES = 2**21
MAX_LOGPROBS = 2**22
USUAL_LOGPROBS = 32
"""So many a position are always allowed: they cost about as much as the position itself."""

_CHARACTERS_PER_ENTRY = 32
"""A grammar is only copied, whereas a stop string is tokenized and a list is walked."""
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")


def check_options(obj: Any, sequences: int) -> None:
    """For a request whose values are in range, before it is expanded."""
    if sequences == 1:
        return
    _check_prompts(obj.input_ids, sequences, MAX_PROMPT_TOKENS, "tokens")
    _check_prompts(obj.text, sequences, MAX_EXPANDED_CHARACTERS, "characters")
    given = obj.sampling_params
    each = given if isinstance(given, list) else [given or {}]
    entries = sum(map(_entries, each)) * sequences // len(each)
    ids = getattr(obj, "token_ids_logprob", None) or [0]
    entries += len(ids) * sequences if isinstance(ids[0], int) else 0
    if entries > MAX_OPTION_ENTRIES:
        raise Refusal(
            "field_refused",
            f"sampling_params and token_ids_logprob are too large to copy for {sequences:,} sequences: "
            f"that makes {entries:,} entries, and the limit is {MAX_OPTION_ENTRIES:,}",
        )


def _check_prompts(given: Any, sequences: int, limit: int, unit: str) -> None:
    if given is None or not len(given):
        return
    prompts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    if sum(len(prompt or ()) for prompt in prompts) * sequences // len(prompts) > limit:
        raise Refusal("field_refused", f"the prompts, times n, exceed the limit of {limit:,} {unit}")


def _entries(params: dict[str, Any]) -> int:
    count = len(params.get("logit_bias") or ()) + len(params.get("stop_token_ids") or ())
    for name in ("stop", "stop_regex"):
        count += sum(map(len, params.get(name) or ()))
    copied = sum(len(params.get(name) or "") for name in _GRAMMARS) + len(str(params.get("custom_params")))
    return count + copied // _CHARACTERS_PER_ENTRY


class Costs:
    """Adds up one request's prompts as they are tokenized."""

    __slots__ = ("_logprobs", "_tokens")

    def __init__(self) -> None:
        self._tokens = self._logprobs = 0

    def add(self, tokenized: Any, samples: int, context_len: int) -> None:
        prompt = len(tokenized.input_ids)
        self._tokens += prompt * samples
        if self._tokens > MAX_PROMPT_TOKENS:
            raise Refusal(
                "field_refused", f"the prompts, times n, exceed the limit of {MAX_PROMPT_TOKENS:,} tokens"
            )
        if not getattr(tokenized, "return_logprob", False):
            return
        width = tokenized.top_logprobs_num + len(tokenized.token_ids_logprob or ())
        if width <= USUAL_LOGPROBS:
            return
        new_tokens = tokenized.sampling_params.max_new_tokens
        positions = min(context_len, context_len if new_tokens is None else max(new_tokens, 1))
        if tokenized.logprob_start_len >= 0:
            # A session's history, which only the scheduler knows, is part of the prompt.
            longest = prompt if tokenized.session_params is None else context_len
            positions += max(0, longest - tokenized.logprob_start_len)
        self._logprobs += width * positions * samples
        if self._logprobs > MAX_LOGPROBS:
            raise Refusal(
                "field_refused",
                f"top_logprobs_num and token_ids_logprob ask for more than {MAX_LOGPROBS:,} logprobs over "
                "all positions; lower them or max_new_tokens",
            )
