"""The options that a client may give a media processor, each with its type and range."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvguard.serving.bounds.media import MAX_IMAGE_PIXELS, MAX_VIDEO_PIXELS, MediaError

_Tiles = Annotated[int, Field(ge=0, le=128)] | None
_Frames = Annotated[int, Field(ge=1, le=2**16)] | None
_Tokens = Annotated[int, Field(ge=1, le=2**24)] | None
_Side = Annotated[int, Field(ge=1, le=8192)] | None
_Word = Annotated[str, Field(max_length=64)] | None
_Text = Annotated[str, Field(max_length=2**20)] | None


class _Options(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    detail: Literal["auto", "low", "high", "original", "default"] | None = None
    min_dynamic_patch: _Tiles = None
    max_dynamic_patch: _Tiles = None
    image_max_dynamic_patch: _Tiles = None
    video_max_dynamic_patch: _Tiles = None
    max_slice_nums: _Tiles = None
    # A minimum enlarges, and so makes work. A maximum only shrinks.
    min_pixels: Annotated[int, Field(ge=0, le=4096 * 4096)] | None = None
    max_pixels: Annotated[int, Field(ge=1, le=4 * MAX_IMAGE_PIXELS)] | None = None
    total_pixels: Annotated[int, Field(ge=1, le=MAX_VIDEO_PIXELS)] | None = None
    total_max_pixels: Annotated[int, Field(ge=1, le=MAX_VIDEO_PIXELS)] | None = None
    max_long_side_pixel: _Side = None
    resized_height: _Side = None
    resized_width: _Side = None
    max_image_tokens: _Tokens = None
    max_tokens_per_frame: _Tokens = None
    image_mode: _Word = None
    downsample_mode: _Word = None
    crop_mode: bool | None = None
    prefix: _Text = None

    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    timestamp: Annotated[float, Field(ge=0, le=10**7)] | _Word = None
    nframes: _Frames = None
    num_frames: _Frames = None
    min_frames: _Frames = None
    max_frames: _Frames = None
    use_audio: bool | None = None
    use_audio_in_video: bool | None = None
    seq: _Tokens = None
    k_mode: _Word = None
    question: _Text = Field(None, alias="_question")
    audio_cap: Annotated[float, Field(ge=0, le=10**6)] | None = None
    audio_sr: Annotated[int, Field(ge=1000, le=192_000)] | None = None


_NAMES = frozenset(field.alias or name for name, field in _Options.model_fields.items())
_GROUPS = frozenset({"images_kwargs", "videos_kwargs", "audio_kwargs", "preprocess_kwargs"})


def screen_options(field: str, options: object, *, closed: bool = False, nested: bool = False) -> Any:
    """Return the known options, or raise for one out of range. Others are dropped, or refused if `closed`."""
    if options is None:
        return None
    if not isinstance(options, dict):
        raise MediaError(f"{field} must be an object")
    groups = frozenset() if nested else _GROUPS
    if closed and (unknown := options.keys() - _NAMES - groups):
        raise MediaError(f"{field} cannot hold {min(map(str, unknown))[:64]!r} on this server")
    known = {name: options[name] for name in sorted(_NAMES) if name in options}
    try:
        _Options.model_validate(known)
    except ValidationError as error:
        first = error.errors()[0]
        raise MediaError(f"{field}: {first['loc'][0]} is not valid: {first['msg'].lower()}") from None
    for name in sorted(groups & options.keys()):
        known[name] = screen_options(f"{field}.{name}", options[name], closed=closed, nested=True)
    return known
