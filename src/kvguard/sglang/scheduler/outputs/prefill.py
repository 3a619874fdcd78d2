"""Cutting a prefill's flat results, prompt logprobs and hidden states, into replies.

SGLang moves a cursor as it visits the requests, and some of its branches forget to. Here each row's span
comes from the lengths that the batch was launched with, whatever has become of the other rows since.
If the spans do not add up to the result, the requests that would read it fail.
"""

import itertools
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.runtime_context import get_schedule

from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Batch, Req
from kvguard.sglang.scheduler.outputs.pooling import readout_positions


class _Output(Protocol):
    """A whole batch's values, row after row, with the spans that kvguard has found in them."""

    input_token_logprobs: Sized | None
    hidden_states: torch.Tensor
    kvguard_logprobs: dict[Req, slice]
    kvguard_states: "dict[Req, _States]"


class _Result(Protocol):
    logits_output: _Output
    extend_input_len_per_req: list[int]
    extend_logprob_start_len_per_req: list[int]


class _Processor(Protocol):
    is_generation: bool

    def _get_prefill_hidden_capture_mode(self, batch: Batch) -> Any: ...


class _States(NamedTuple):
    span: slice
    position: int
    """The position of the span's first token within its request."""


@dataclass
class _PromptStates:
    """The hidden states of a prompt's positions from `start` on, gathered over its chunks."""

    start: int
    rows: list[list[float]] = field(default_factory=list)

    def add(self, states: torch.Tensor, position: int) -> None:
        if position > self.start + len(self.rows):  # after a retraction, more of the prompt was cached
            self.start, self.rows = position, []
        self.rows += states[self.start + len(self.rows) - position :].tolist()


def _spans(counts: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _fail(req: Req, what: str) -> None:
    message = f"The server could not tell which of a batch's {what} are this request's. Send it again."
    req.discard_output_reason = req.discard_output_reason or FINISH_ABORT(
        message, HTTPStatus.INTERNAL_SERVER_ERROR, "InternalServerError"
    )


def _cut_logprobs(batch: Batch, result: _Result) -> dict[Req, slice]:
    positions = [readout_positions(req) for req in batch.reqs]
    if all(positions):
        counts = list(map(len, positions))
    else:
        bounds = zip(result.extend_logprob_start_len_per_req, result.extend_input_len_per_req, strict=True)
        counts = [end - start for start, end in bounds]
    flat = result.logits_output.input_token_logprobs
    if sum(counts) == (0 if flat is None else len(flat)):
        return dict(zip(batch.reqs, _spans(counts), strict=True))
    for req, count in zip(batch.reqs, counts, strict=True):
        if req.return_logprob and count:
            _fail(req, "logprobs")
    return {}


def _cut_states(processor: _Processor, batch: Batch, result: _Result) -> dict[Req, _States]:
    every_token = processor._get_prefill_hidden_capture_mode(batch).is_full()
    counts = result.extend_input_len_per_req if every_token else [1] * len(batch.reqs)
    # A captured graph may pad the end.
    if sum(counts) <= len(result.logits_output.hidden_states):
        return dict(zip(batch.reqs, map(_States, _spans(counts), batch.prefix_lens), strict=True))
    for req in batch.reqs:
        if req.return_hidden_states:
            _fail(req, "hidden states")
    return {}


def _process_prefill(original: Hook, processor: _Processor, batch: Batch, result: _Result) -> None:
    if processor.is_generation:
        output = result.logits_output
        if batch.return_logprob:
            output.kvguard_logprobs = _cut_logprobs(batch, result)
        if batch.return_hidden_states and output.hidden_states is not None:
            output.kvguard_states = _cut_states(processor, batch, result)
    original(processor, batch, result)


def _process_disaggregated_prefill(original: Hook, scheduler: object, batch: Batch, result: _Result) -> None:
    if batch.return_logprob:
        result.logits_output.kvguard_logprobs = _cut_logprobs(batch, result)
    original(scheduler, batch, result)


def _add_prompt_logprobs(
    original: Hook,
    processor: object,
    row: int,
    req: Req,
    output: _Output,
    _cursor: int,
    _count: int,
    **kwargs: Any,
) -> None:
    if (span := output.kvguard_logprobs.get(req)) is not None:
        original(processor, row, req, output, span.start, span.stop - span.start, **kwargs)


def _add_logprobs(original: Hook, processor: object, row: int, req: Req, *args: Any) -> Any:
    """Report no output logprobs for a request that asked for no tokens.

    SGLang samples a token for such a request, and reports its logprob, only if a neighbour wants tokens.
    """
    count = original(processor, row, req, *args)
    if req.is_prefill_only:
        req.logprob.output_token_logprobs_val.clear()
        req.logprob.output_token_logprobs_idx.clear()
    return count


def _append_states(_: Hook, __: object, *, req: Any, logits_output: _Output, store: bool, **___: Any) -> int:
    """Add a prefill's hidden states to a reply.

    A reply holds one list for the prompt, then one state for each further token. `store` says whether this
    step's states go into the reply now. Otherwise a prompt's are kept until its last chunk.
    """
    cut = logits_output.kvguard_states.get(req)
    if cut is None or not req.return_hidden_states:
        return 0
    states = logits_output.hidden_states[cut.span]
    # If the request has output already, this is a decode step in a mixed batch, or the prefill after a
    # retraction.
    if req.return_hidden_states == "last" or req.output_ids:
        if store:
            req.hidden_states.append(states[-1].tolist())
        return 0
    if not hasattr(req, "kvguard_prompt_states"):
        req.kvguard_prompt_states = _PromptStates(_last_chunk_start(req, cut.position, len(states)))
    req.kvguard_prompt_states.add(states, cut.position)
    if store:
        req.hidden_states.append(vars(req).pop("kvguard_prompt_states").rows)
    return 0


def _last_chunk_start(req: Req, cached: int, first_chunk: int) -> int:
    """Return where a prompt's last chunk would begin if the request ran alone.

    SGLang returns the hidden states of the last chunk only, and where chunks begin depends on the neighbours.
    """
    chunk, computed = get_schedule().chunked_prefill_size or 0, len(req.origin_input_ids) - cached
    if chunk <= 0 or first_chunk == computed:
        return cached
    return cached + (computed - 1) // chunk * chunk


_COMPONENTS = "sglang.srt.managers.scheduler_components"
RESULTS = f"{_COMPONENTS}.batch_result_processor.SchedulerBatchResultProcessor"
_LOGPROBS = f"{_COMPONENTS}.logprob_result_processor.SchedulerLogprobResultProcessor"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
HOOKS: dict[str, Hook] = {
    f"{RESULTS}.process_batch_result_prefill": _process_prefill,
    f"{RESULTS}._append_prefill_hidden_states": _append_states,
    f"{_SCHEDULER}.process_batch_result_disagg_prefill": _process_disaggregated_prefill,
    f"{_LOGPROBS}.add_input_logprob_return_values": _add_prompt_logprobs,
    f"{_LOGPROBS}.add_logprob_return_values": _add_logprobs,
}
