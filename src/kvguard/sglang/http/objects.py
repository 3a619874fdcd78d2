"""What this package reads and writes on SGLang's objects. SGLang ships no types that mypy can use."""

import asyncio
import enum
from collections.abc import Container, Mapping, Sequence
from typing import Any, Protocol

from kvguard.serving.reloading import Reloader
from kvguard.serving.tenancy import Tenancy

Options = dict[str, Any]
"""A JSON object from a client, such as `sampling_params`."""


class ModelConfig(Protocol):
    vocab_size: int
    context_len: int
    is_image_understandable_model: bool
    is_audio_understandable_model: bool


class PendingRequest(Protocol):
    """`ReqState`."""

    dispatched: bool


class TokenizerManager(Protocol):
    kvguard_tenancy: Tenancy
    kvguard_reloader: Reloader

    server_args: Any
    """As the operator gave them, before SGLang resolved any "auto"."""
    model_config: ModelConfig
    served_model_name: str
    is_generation: bool
    allow_auto_truncate: bool
    disaggregation_mode: enum.Enum
    lora_ref_cache: Container[str]
    rid_to_state: Mapping[str, PendingRequest]
    asyncio_tasks: set[asyncio.Task[Any]]

    def abort_request(self, rid: str) -> None: ...

    def _dispatch_to_scheduler(self, message: object) -> None: ...


class RequestInput(Protocol):
    """`GenerateReqInput` or `EmbeddingReqInput`: a prompt or a batch, before it is tokenized.

    A field that only one of them has is read with `getattr`. Until `Ranges.check` has passed, a field may
    hold any JSON.
    """

    rid: str | list[str]
    text: str | list[str] | None
    input_ids: list[int] | list[list[int]] | None
    image_data: object
    video_data: object
    audio_data: object
    sampling_params: Options | list[Options] | None
    lora_path: str | list[str | None] | None
    is_single: bool
    batch_size: int


class SamplingParams(Protocol):
    max_new_tokens: int | None
    custom_params: Options | None


class SessionParams(Protocol):
    id: str | None
    rid: str | None


class TokenizedInput(Protocol):
    """One sequence, as it is sent to the scheduler. An embedding has only the first four fields."""

    input_ids: Sequence[int]
    mm_inputs: object
    sampling_params: SamplingParams
    routed_dp_rank: int | None

    cache_salt: str | None
    extra_key: str | None
    routing_key: str | None
    bootstrap_room: int | None
    session_id: str | None
    session_params: SessionParams | None
    logprob_start_len: int
    top_logprobs_num: int
    token_ids_logprob: list[int] | None


class OpenSessionInput(Protocol):
    capacity_of_str_len: int
    streaming: bool | None
    timeout: float | None
