"""What becomes of each field of SGLang's request objects. Every route ends in one of those objects."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from kvguard.serving.refusals import Refusal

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
"""Cleared without an error, since routers and client libraries send some of them unasked."""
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
"""These shape only the request's own input and output, within the limits that `ranges` sets."""
CLASSIFIED = frozenset(REFUSED) | DROPPED | COMPUTED | DISAGGREGATED | GUARDED | PASSED


def screen(obj: object, *, raw: bool, disaggregated: bool) -> None:
    """Raise Refusal for a field that cannot be guarded, and clear those that are dropped."""
    kind: type = type(obj)
    refused, dropped = _plan(kind, raw, disaggregated)
    values = vars(obj)
    for name, default, why in refused:
        if values[name] is not default and values[name] != default:
            raise Refusal("field_refused", f"{name} is not allowed on this server: {why}")
    values.update(dropped)


def name_the_field(original: Callable[[object], str | None], body: object) -> str | None:
    """`/generate` checks its body against a schema, whose errors name no field. Try each field alone."""
    if (error := original(body)) is None or not isinstance(body, dict):
        return error
    for name in sorted(CLASSIFIED & body.keys()):
        if original({name: body[name]}) != error:
            continue
        if name == "sampling_params" and isinstance(params := body[name], dict):
            keys = itertools.islice(params, len(CLASSIFIED))
            name += next((f".{key[:64]}" for key in keys if original({name: {key: params[key]}})), "")
        return f"{name}: {error}"
    return error


@functools.cache
def _plan(
    kind: type, raw: bool, disaggregated: bool
) -> tuple[list[tuple[str, object, str]], dict[str, None]]:
    """Return the refused fields, each with its default and the reason, and the fields to clear."""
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
