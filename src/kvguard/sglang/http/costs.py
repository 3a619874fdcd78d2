"""What one request may cost once SGLang has copied it for each of its prompts and samples.

Each value may be in range and their product still take gigabytes, or hold the scheduler for minutes.
"""

from collections.abc import Sequence
from typing import Any

from kvguard.serving.bounds.prompts import MAX_EXPANDED_CHARACTERS
from kvguard.serving.refusals import Refusal
from kvguard.sglang.http.objects import Options, RequestInput, TokenizedInput

MAX_PROMPT_TOKENS = 2**25
MAX_OPTION_ENTRIES = 2**21
MAX_LOGPROBS = 2**22
USUAL_LOGPROBS = 32
"""This many logprobs for each position are not counted: they cost about as much as the position itself."""

_CHARACTERS_PER_ENTRY = 32
"""So many characters of a grammar count as one entry. It is only copied, while a stop string is tokenized."""
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")


def check_options(obj: RequestInput, sequences: int) -> None:
    """Raise Refusal if the copies would be too large. Call it after `Ranges.check`, before any is made."""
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


def _check_prompts(given: Sequence[Any] | None, sequences: int, limit: int, unit: str) -> None:
    if given is None or not len(given):
        return
    prompts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    if sum(len(prompt or ()) for prompt in prompts) * sequences // len(prompts) > limit:
        raise Refusal("field_refused", f"the prompts, times n, exceed the limit of {limit:,} {unit}")


def _entries(params: Options) -> int:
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

    def add(self, tokenized: TokenizedInput, samples: int, context_len: int) -> None:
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
