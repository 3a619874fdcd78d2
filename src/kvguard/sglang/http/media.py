"""A request's media: screened on arrival, read before SGLang's processor runs, and identified after it."""

import dataclasses
import io
import pkgutil
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import numpy as np
import requests
import torch
from PIL import Image

from kvguard.serving.bounds import media
from kvguard.serving.bounds.media import Allowed, Intake, MediaError
from kvguard.serving.bounds.media_options import screen_options
from kvguard.serving.fairness.threads import TenantThreads
from kvguard.serving.refusals import Refusal
from kvguard.sglang import placeholders
from kvguard.sglang.hooks import Hook
from kvguard.sglang.http import media_identity
from kvguard.sglang.http.generate import GenerateCall, current_call
from kvguard.sglang.http.objects import RequestInput
from kvguard.sglang.http.ranges import check_token_ids
from kvguard.sglang.names import TICKET
from kvguard.sglang.versions import IS_1_0

_FIELDS = {"image_data": "image", "video_data": "video", "audio_data": "audio"}
_CONFIGS = ("mm_processor_kwargs", "images_config", "video_config")
_TILES = ("min_dynamic_patch", "max_dynamic_patch", "image_max_dynamic_patch", "video_max_dynamic_patch")
_MEDIA_IO = "sglang.srt.multimodal.media_io" if IS_1_0 else "sglang.srt.utils.common"

_Change = Callable[[str, object], object]
"""Takes a kind of media and a source, and returns the source to use in its place."""

_THREADS = TenantThreads(ThreadPoolExecutor(128, "kvguard-media"), each=16)
_INTAKES: weakref.WeakKeyDictionary[GenerateCall, Intake] = weakref.WeakKeyDictionary()
_ALLOWED: ContextVar[Allowed] = ContextVar("kvguard_media_allowed", default="inline")
"""Takes the policy's rule into SGLang's download. A download that kvguard did not start may fetch nothing."""


def _init_req_state(original: Hook, manager: Any, obj: RequestInput, *args: Any, **kwargs: Any) -> Any:
    call = current_call()
    if obj is call.obj and call.context.tenant is not None:
        allowed = call.tenancy.policy.limits.media
        try:
            screen(obj, allowed, in_process=call.context.route is None)
        except MediaError as error:
            raise Refusal("field_refused", str(error)) from None
        if manager.mm_processor is not None:
            _INTAKES[call] = _intake(allowed)
    return original(manager, obj, *args, **kwargs)


def screen(obj: RequestInput, allowed: Allowed, *, in_process: bool) -> None:
    """Check what can be checked without reading any media, before any prompt of a batch is sent."""
    for name in _CONFIGS:
        if (given := getattr(obj, name, None)) is not None:
            each = [screen_options(name, one) for one in (given if isinstance(given, list) else [given])]
            setattr(obj, name, each if isinstance(given, list) else each[0])
    for name in _TILES:
        if (given := getattr(obj, name, None)) is not None:
            screen_options("the request", {name: given})
    count = 0

    def check(kind: str, source: object) -> object:
        nonlocal count
        if (count := count + 1) > media.MAX_ITEMS:
            raise MediaError(f"a request may hold at most {media.MAX_ITEMS} media items")
        if isinstance(source, str):
            media.check_source(source, allowed)
        elif not isinstance(source, bytes | Image.Image) and not (
            in_process and kind == "video" and isinstance(source, np.ndarray | torch.Tensor)
        ):
            raise MediaError("an item must be a URL or base64")
        return source

    for name in _FIELDS:
        if (given := getattr(obj, name)) is not None:
            # SGLang has repeated a batch once for each sample.
            _map_field(name, given if obj.is_single else given[: obj.batch_size], check)


async def _tokenize_one_request(original: Hook, manager: Any, obj: Any) -> Any:
    call = current_call()
    intake, tenant = _INTAKES.get(call), call.context.tenant
    if intake is None or tenant is None or not obj.contains_mm_input():
        return await original(manager, obj)
    given = {name: getattr(obj, name) for name in _FIELDS}
    try:
        taken = await _THREADS.run(
            tenant.name, lambda: {name: _take(name, items, intake) for name, items in given.items()}
        )
        vars(obj).update(taken)
        tokenized = await original(manager, obj)
        if not tokenized.mm_inputs or not tokenized.mm_inputs.mm_items:
            check_token_ids(tokenized.input_ids, manager.model_config.vocab_size)
            return tokenized
        placeholders.check_grids(tokenized.mm_inputs, manager.model_config.hf_config)
        salt = call.tenancy.policy.keyring.open_ticket(tokenized.sampling_params.custom_params[TICKET]).salt
        options = [getattr(obj, name, None) for name in (*_CONFIGS, *_TILES)]
        await _THREADS.run(tenant.name, lambda: media_identity.identify(tokenized.mm_inputs, salt, options))
        call.raise_if_ended()
        return tokenized
    except MediaError as error:
        raise Refusal("field_refused", str(error)) from None
    except ValueError:
        raise
    except Exception as error:
        # For a damaged file or a stray placeholder, a processor may raise any kind of error.
        cause = f"this model cannot process these media with this prompt ({type(error).__name__})"
        raise Refusal("field_refused", cause) from error
    finally:
        vars(obj).update(given)


def _take(name: str, items: object, intake: Intake) -> object:
    if name == "video_data" and isinstance(items, list):
        # Within one prompt's videos, a list is a video given as its frames.
        return [
            _map_field(name, item, intake.take, "image" if isinstance(item, list) else "video")
            for item in items
        ]
    return _map_field(name, items, intake.take)


def _map_field(name: str, items: object, change: _Change, kind: str = "") -> object:
    try:
        return _map(kind or _FIELDS[name], items, change)
    except MediaError as error:
        raise MediaError(f"{name}: {error}") from None


def _map(kind: str, item: object, change: _Change) -> Any:
    """Return a copy with each source changed. Nothing but a source and known options gets through."""
    if item is None:
        return None
    if isinstance(item, list | tuple):
        return [_map(kind, part, change) for part in item]
    if isinstance(item, dict):
        if "url" not in item or "format" in item:
            raise MediaError(
                "an item must be a URL or base64: the server computes features and hashes itself"
            )
        options = {name: value for name, value in item.items() if name not in ("url", "content_hash")}
        return screen_options("an item", options, closed=True) | {"url": change(kind, item["url"])}
    if dataclasses.is_dataclass(item):
        rebuild: Any = type(item)
        return rebuild(**_map(kind, vars(item), change))
    return change(kind, item)


def _intake(allowed: Allowed) -> Intake:
    def download(kind: str, url: str) -> bytes:
        """Through SGLang, so that its own limits on hosts, size and time hold too."""
        media_io = pkgutil.resolve_name(_MEDIA_IO)
        # The thread's session would send one tenant's cookies with the next one's request.
        media_io.get_mm_http_session().cookies.clear()
        token = _ALLOWED.set(allowed)
        try:
            return bytes((media_io.get_image_bytes if kind == "image" else media_io.get_video_bytes)(url))
        except MediaError:
            raise
        except (ValueError, requests.RequestException) as error:
            raise MediaError(f"a URL could not be fetched: {error}"[:300]) from None
        finally:
            _ALLOWED.reset(token)

    return Intake(allowed, download)


def _check_url(original: Hook, url: str) -> Any:
    """SGLang calls this before each request of a download, so also for each redirect."""
    if (allowed := _ALLOWED.get()) != "any" and "://" not in url:
        raise MediaError("a URL redirects to something that is no URL")
    media.check_source(url, allowed)
    return original(url)


def _decode_frames(original: Hook, video: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
    media.check_frames(len(indices), *video.frame_shape)
    return original(video, indices, *args, **kwargs)


async def _create_transcription(
    original: Hook, serving: Any, audio_data: bytes, *args: Any, **kwargs: Any
) -> Any:
    """This route decodes its upload before it makes a request of it."""
    try:
        media.check_recording(io.BytesIO(audio_data))
    except MediaError as error:
        return serving.create_error_response(f"file: {error}")
    return await original(serving, audio_data, *args, **kwargs)


def _read_image(original: Hook, index: int, image: object) -> Any:
    """`/v1/systemone` reads its images before it makes a request of them."""
    state = pkgutil.resolve_name("sglang.srt.entrypoints.http_server:get_global_state")()
    intake = _intake(state.tokenizer_manager.kvguard_tenancy.policy.limits.media)
    return original(index, _map("image", image, intake.take))


_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_PROCESSOR = "sglang.srt.multimodal.processors.base_processor.BaseMultimodalProcessor"
_VIDEO = "sglang.srt.utils.video_decoder.VideoDecoderWrapper"
_TRANSCRIPTION = "sglang.srt.entrypoints.openai.serving_transcription.OpenAIServingTranscription"

HOOKS: dict[str, Hook] = placeholders.HOOKS | {
    f"{_MANAGER}._init_req_state": _init_req_state,
    f"{_MANAGER}._tokenize_one_request": _tokenize_one_request,
    f"{_MEDIA_IO}.{'validate_remote_media_url' if IS_1_0 else '_assert_media_url_allowed'}": _check_url,
    f"{_PROCESSOR}._prepare_mm_items_for_transport": media_identity.prepare_for_transport,
    f"{_VIDEO}.get_frames_at": _decode_frames,
    f"{_VIDEO}.get_frames_as_tensor": _decode_frames,
    f"{_TRANSCRIPTION}.create_transcription": _create_transcription,
    "sglang.srt.entrypoints.systemone.serving._read_image": _read_image,
}
