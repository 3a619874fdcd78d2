"""SGLang's objects, as far as the scheduler's side of kvguard uses them. SGLang ships no usable types.

A member is `Any` where kvguard hands it back to SGLang, or reaches into it in one place only.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch

from kvguard.sglang.request_state import FinishReason, RequestState


class SamplingParams(Protocol):
    custom_params: dict[str, object] | None
    max_new_tokens: int
    min_new_tokens: int
    ignore_eos: bool
    temperature: float
    top_k: int
    min_p: float


class Sampled(Protocol):
    """A request with sampling parameters: the HTTP process's message, or the scheduler's `Req`."""

    sampling_params: SamplingParams


class KVRecord(Protocol):
    """A request's row and what it holds there."""

    req_pool_idx: int
    cache_protected_len: int
    kv_allocated_len: int
    holds_kv: bool
    mamba_pool_idx: torch.Tensor
    mamba_last_track_seqlen: int | None
    mamba_cow_src_index: torch.Tensor | None
    mamba_needs_clear: bool
    mamba_ping_pong_track_buffer: torch.Tensor | None


class Req(Sampled, Protocol):
    kvguard: RequestState
    rid: str
    kv: KVRecord
    origin_input_ids: "array[int]"
    output_ids: "array[int]"
    seqlen: int
    prefix_len: int
    cached_tokens: int
    extend_len: int
    extend_end: int
    last_node: int | None
    cache_request_handle: object
    is_retracted: bool
    retracted_stain: bool
    """Whether it has ever been retracted."""
    retraction_count: int
    is_prefill_only: bool
    beam_group: object
    tokenizer: object
    grammar: object
    grammar_key: object

    # With any of these, the same tokens give different KV.
    extra_key: str | None
    lora_id: str | None
    multimodal_inputs: object
    input_embeds: object
    positional_embed_overrides: object
    token_type_ids: list[int] | None

    # What decides whether its KV is cached, and which of its output is sent.
    skip_radix_cache_insert: bool
    discard_output_reason: FinishReason | None
    to_finish: FinishReason | None
    finished_reason: FinishReason | None
    finished_len: int | None
    output_ids_through_stop: "array[int]"
    require_reasoning: bool
    return_hidden_states: bool
    return_routed_experts: bool
    return_indexer_topk: bool
    return_sampling_mask: bool
    return_logprob: bool
    logprob: Any
    routed_experts: torch.Tensor | None
    indexer_topk: torch.Tensor | None
    token_indices_to_pool: list[int] | None
    multi_item_delimiter_indices: list[int] | None

    # How its prefill server and its decode server find each other.
    bootstrap_host: str | None
    bootstrap_port: int | None
    bootstrap_room: int
    metadata_buffer_index: int
    disagg_kv_sender: object

    def finished(self) -> bool: ...

    def set_finish_with_abort(self, error_msg: str) -> None: ...


class ForwardMode(Protocol):
    name: str

    def is_idle(self) -> bool: ...

    def is_decode(self) -> bool: ...

    def is_extend(self) -> bool: ...

    def is_mixed(self) -> bool: ...

    def is_extend_without_speculative(self) -> bool: ...


class ModelConfig(Protocol):
    vocab_size: int
    is_encoder_decoder: bool


class Batch(Protocol):
    reqs: list[Req]
    decoding_reqs: list[Req] | None
    forward_mode: ForwardMode
    forward_iter: int
    device: str
    model_config: ModelConfig
    spec_algorithm: Any
    req_pool_indices: torch.Tensor
    seq_lens: torch.Tensor
    seq_lens_cpu: torch.Tensor
    out_cache_loc: torch.Tensor
    prefix_lens: list[int]
    extend_lens: list[int]
    batch_is_full: bool
    is_prefill_only: bool
    has_grammar: bool
    return_logprob: bool
    return_hidden_states: bool
    mamba_track_indices: torch.Tensor | None
    mamba_clear_indices: torch.Tensor | None
    mamba_cow_src_indices: torch.Tensor | None
    mamba_cow_dst_indices: torch.Tensor

    def is_empty(self) -> bool: ...

    def new_tokens_required_next_decode(self) -> int: ...

    def filter_batch(self, *, reqs_to_exclude: list[Req]) -> None: ...


class Key(Protocol):
    token_ids: "array[int]"
    extra_key: str | None
    cache_salt: str
    is_bigram: bool
    limit: int | None

    def __len__(self) -> int: ...

    def child_key(self, page_size: int) -> object: ...


class ComponentData(Protocol):
    """What a node has in one pool."""

    value: torch.Tensor | None
    host_value: torch.Tensor | None
    lock_ref: int
    host_lock_ref: int


class Node(Protocol):
    id: int
    key: Key
    parent: "Node"
    children: dict[object, "Node"]
    component_data: Sequence[ComponentData]
    evicted: bool
    last_access_time: float
    write_through_pending_id: int | None
    load_back_pending_id: int | None
    event_hash_value: list[int] | None


class Allocator(Protocol):
    """An allocator of KV pages."""

    size_full: int
    page_size: int

    def get_kvcache(self) -> Any: ...

    def available_size(self) -> int: ...

    def create_prefill_budget(self, tree_cache: Any) -> Any: ...


class HasAllocator(Protocol):
    """A scheduler, a model runner or a radix cache: all share one allocator."""

    token_to_kv_pool_allocator: Allocator


class Scheduler(HasAllocator, Protocol):
    tree_cache: Any
    waiting_queue: list[Req]
    chunked_req: Req | None
    forward_ct: int
    page_size: int
    truncation_align_size: int | None
    chunked_prefill_size: int | None
    max_running_requests: int
    max_req_input_len: int
    is_generation: bool
    enable_hierarchical_cache: bool
    tokenizer: object
    grammar_manager: Any
    dp_tp_cpu_group: torch.distributed.ProcessGroup | None
    new_token_ratio_tracker: Any
    ipc_channels: Any

    def collect_inflight_reqs(self) -> Iterable[Req]: ...

    def abort_request(self, recv_req: Any) -> None: ...

    def init_req_max_new_tokens(self, req: Req) -> None: ...

    def get_num_allocatable_reqs(self, running_bs: int, *, running_batch: Batch) -> int: ...

    def _add_request_to_queue(self, req: Req, *, is_retracted: bool = False) -> None: ...
