"""A prompt's placeholders must match its media.

SGLang joins the embeddings of a whole batch and deals them out to its placeholders in order. A request with
one too many or too few would shift its neighbours' embeddings, or stop the server.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kvguard.serving.bounds.media import MediaError
from kvguard.sglang.hooks import Hook

MISMATCH = "the prompt's media placeholders do not match its media"


def check_grids(media: Any, hf_config: Any) -> None:
    """For a model that cuts images into a grid, check each image's count of placeholders against its grid."""
    merge = getattr(getattr(hf_config, "vision_config", None), "spatial_merge_size", None)
    for item in media.mm_items:
        grid = item.model_specific_data.get("image_grid_thw")
        if merge and item.is_image() and grid is not None and item.offsets is not None:
            patches = int(
                np.prod(np.reshape(grid.tolist() if hasattr(grid, "tolist") else grid, (-1, 3)), 1).sum()
            )
            if sum(end - start + 1 for start, end in item.offsets) != patches // merge**2:
                raise MediaError(MISMATCH)


def _load_mm_data(
    original: Callable[..., Any],
    processor: Any,
    prompt: Any,
    multimodal_tokens: Any,
    image_data: Any = None,
    video_data: Any = None,
    audio_data: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Refuse a media token outside any placeholder, which SGLang would count as part of an item."""
    tokens, decode = multimodal_tokens, processor._tokenizer.decode
    rest = tokens.get_combined_regex().sub(" ", prompt if isinstance(prompt, str) else decode(prompt))
    ids = (tokens.image_token_id, tokens.video_token_id, tokens.audio_token_id)
    for items, token in zip((image_data, video_data, audio_data), ids, strict=True):
        if items and isinstance(token, int) and token >= 0 and (text := decode([token])) and text in rest:
            raise MediaError(MISMATCH)
    return original(processor, prompt, tokens, image_data, video_data, audio_data, *args, **kwargs)


def _process_and_combine(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except StopIteration:
        # The processor ran out of items. asyncio cannot pass this error on, and the request would never end.
        raise MediaError(MISMATCH) from None


def _add_request_to_queue(
    original: Callable[..., Any], scheduler: Any, req: Any, *args: Any, **kwargs: Any
) -> Any:
    """Check again in the scheduler, where the prompt is final: padded, joined to its session's, and cut."""
    config = scheduler.model_config
    pads_in_place = config.is_multimodal and scheduler.pad_input_ids_func and not config.is_encoder_decoder
    if pads_in_place and not req.output_ids and not _fits(req):
        req.set_finish_with_abort(MISMATCH)
    return original(scheduler, req, *args, **kwargs)


def _fits(req: Any) -> bool:
    media = req.multimodal_inputs
    items = media.mm_items if media else []
    if any(item.offsets is None for item in items):
        return True  # such a model places its embeddings itself, request by request
    padded = np.array(req.origin_input_ids) >= _FIRST_PAD
    spans = [span for item in items for span in item.offsets]
    inside = all(0 <= start <= end < len(padded) and padded[start : end + 1].all() for start, end in spans)
    return inside and int(padded.sum()) == sum(end - start + 1 for start, end in spans)


_FIRST_PAD = 1_000_000
"""SGLang gives placeholders ids from here up."""

_PROCESSOR = "sglang.srt.multimodal.processors.base_processor.BaseMultimodalProcessor"

HOOKS: dict[str, Hook] = {
    f"{_PROCESSOR}.load_mm_data": _load_mm_data,
    f"{_PROCESSOR}.process_and_combine_mm_data": _process_and_combine,
    "sglang.srt.managers.scheduler.Scheduler._add_request_to_queue": _add_request_to_queue,
}
