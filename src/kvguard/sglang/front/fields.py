"""What becomes of each field of SGLang's request objects. Every route ends in one of those objects."""

import dataclasses
import functools
from typing import Any

from kvguard.sglang.front.refusals import Refusal

_EMBEDDINGS = "they bypass the token ids that the cache and the page check go by"
_ENCODER = "separate encoder servers are not guarded"

REFUSED = {
    "input_embeds": _EMBEDDINGS,
    "positional_embed_overrides": _EMBEDDINGS,
    "embed_overrides": _EMBEDDINGS,
    "embed_override_token_id": _EMBEDDINGS,
    "custom_logit_processor": "it would run the client's code in the scheduler",
    "kv_hints": "they would steer storage that all tenants share",
    "encoder_urls": _ENCODER,
    "encoder_handoff": _ENCODER,
    "need_wait_for_mm_inputs": _ENCODER,
    "num_items_assigned": _ENCODER,
}
DROPPED = frozenset(
    {
        "priority",  # would outrank other tenants, in the queue and in eviction
        "lora_id",  # would pass by the adapter allow-list
        "http_worker_ipc",  # names the socket that gets the output
        "mm_hashes",  # would let a client choose the key of another's media
        "mm_content_hashes",
        "mm_routing_labels",
        "custom_labels",  # would give metrics unbounded labels
    }
)
COMPUTED = frozenset({"multi_item_delimiter_indices", "token_indices_to_pool", "decision_layout"})
"""Offsets into a whole batch's hidden states. The scoring routes compute them; a client may not."""
DISAGGREGATED = frozenset(
    {"bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key", "decode_tp_size"}
)
"""Refused unless this is a prefill or a decode server."""
GUARDED = frozenset(
    """
    rid session_id session_params cache_salt extra_key routing_key lora_path input_ids sampling_params
    """.split()  # noqa: SIM905
)
"""Checked, or replaced by a value that is keyed by the tenant."""
PASSED = frozenset(
    """
    text image_data video_data audio_data use_audio_in_video video_config modalities images_config
    mm_processor_kwargs max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch
    watermark stream background require_reasoning max_thinking_tokens bidir_prefix_len
    return_logprob logprob_start_len top_logprobs_num token_ids_logprob token_ids_logprob_rows
    return_sampling_mask sampling_logprobs_mode return_text_in_logprobs return_flat_raw_top_logprobs
    return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask
    return_flat_raw_sampling_mask_b64 return_hidden_states return_routed_experts routed_experts_start_len
    return_indexer_topk return_bytes return_entropy return_prompt_token_ids return_pooled_hidden_states
    routed_dp_rank data_parallel_rank disagg_prefill_dp_rank
    conversation_id log_metrics no_logs external_trace_header received_time
    is_cross_encoder_request dimensions encoding_format embedding_truncate embedding_max_tokens
    embedding_add_special_tokens
    """.split()  # noqa: SIM905
)
"""These shape only the request's own input and output."""
CLASSIFIED = frozenset(REFUSED) | DROPPED | COMPUTED | DISAGGREGATED | GUARDED | PASSED

SAMPLING_PASSED = frozenset(
    """
    max_new_tokens min_new_tokens stop stop_token_ids stop_regex temperature top_p top_k min_p n
    frequency_penalty presence_penalty repetition_penalty json_schema regex ebnf ebnf_full_assistant
    structural_tag ignore_eos skip_special_tokens spaces_between_special_tokens no_stop_trim
    stream_interval logit_bias sampling_seed watermark custom_params beam_width
    """.split()  # noqa: SIM905
)
SAMPLING_REFUSED = frozenset(
    {"is_normalized", "stop_strs", "stop_regex_strs", "stop_str_max_len", "stop_regex_max_len"}
)
"""SGLang's working state. With these a client could skip its validation."""


def screen(obj: Any, *, raw: bool, disaggregated: bool) -> None:
    """Raise Refusal for a field that cannot be guarded, and clear those that are dropped."""
    kind: type = type(obj)
    refused, dropped = _plan(kind, raw, disaggregated)
    values = vars(obj)
    for name, default, why in refused:
        if values[name] is not default and values[name] != default:
            raise Refusal("field_refused", f"{name} is not allowed on this server: {why}")
    values.update(dropped)
    given = obj.sampling_params
    for params in given if isinstance(given, list) else [given or {}]:
        _screen_sampling(params)


def check_token_ids(ids: Any, vocabulary: int) -> None:
    """For one prompt or a batch. An id beyond the vocabulary would stop the server, or pose as a marker."""
    try:
        prompts = [] if ids is None else ids if len(ids) and isinstance(ids[0], list) else [ids]
        valid = all(min(prompt) >= 0 and max(prompt) < vocabulary for prompt in prompts if len(prompt))
    except (KeyError, TypeError):
        valid = False
    if not valid:
        raise Refusal("field_refused", f"token ids must be at least 0 and below {vocabulary}")


@functools.cache
def _plan(
    kind: type, raw: bool, disaggregated: bool
) -> tuple[list[tuple[str, object, str]], dict[str, None]]:
    reasons = dict(REFUSED)
    if raw:
        reasons |= dict.fromkeys(COMPUTED, "only the scoring routes may set it")
    if not disaggregated:
        reasons |= dict.fromkeys(DISAGGREGATED, "it is neither a prefill nor a decode server")
    fields = dataclasses.fields(kind)
    # A field that a later SGLang adds starts closed.
    reasons |= {field.name: "kvguard does not know it" for field in fields if field.name not in CLASSIFIED}
    refused = [
        (field.name, _default(field), reasons[field.name]) for field in fields if field.name in reasons
    ]
    return refused, {field.name: None for field in fields if field.name in DROPPED}


def _default(field: dataclasses.Field[object]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _screen_sampling(params: object) -> None:
    if not isinstance(params, dict):
        raise Refusal("field_refused", "sampling_params must be an object, or a list of objects")
    if not params.keys() <= SAMPLING_PASSED:
        name = min(map(str, params.keys() - SAMPLING_PASSED))
        raise Refusal("field_refused", f"sampling_params cannot hold {name[:64]!r} on this server")
    if params.get("beam_width") not in (None, 1):
        raise Refusal("field_refused", "beam search is not allowed on this server: beams share their pages")
    if not isinstance(params.get("custom_params"), dict | None):
        raise Refusal("field_refused", "custom_params must be an object")
