import base64
import io
import os
import struct
import wave
from array import array

import pytest
import torch
from PIL import Image
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.multimodal.processors.qwen_vl import Modality, MultimodalDataItem, MultimodalProcessorOutput

from kvguard.serving.bounds.media import Intake, MediaError, check_frames, check_source
from kvguard.sglang.http.media import screen
from kvguard.sglang.http.media_identity import identify

PREFIXES = ("https://cdn.example.com/pub", "http://img.example.com:8080/", "file:///srv/media/")


def image(side, form="PNG", mode="1"):
    file = io.BytesIO()
    Image.new(mode, (side, side)).save(file, form)
    return file.getvalue()


def screened(allowed="any", **fields):
    request = GenerateReqInput(text="a", **fields)
    request.normalize_batch_and_arguments()
    screen(request, allowed, in_process=False)
    return request


def test_an_items_identity_is_its_namespace_content_and_shape():
    def identity(salt="acme", value=1.0, grid=(1, 4, 2), start=0, options=None):
        item = MultimodalDataItem(
            modality=Modality.IMAGE,
            feature=torch.full((8, 3), value),
            offsets=[(start, start + 1)],
            model_specific_data={"image_grid_thw": torch.tensor([grid])},
        )
        positions = torch.arange(9).repeat(3, 1)
        media = MultimodalProcessorOutput(
            mm_items=[item], padded_input_ids=array("q", [5] * 9), mrope_positions=positions
        )
        identify(media, salt, options)
        assert list(media.padded_input_ids[start : start + 2]) == item.padding_sequence(2)
        return item.hash, item.pad_value

    assert identity() == identity(start=4)
    changes = [{}, {"salt": "globex"}, {"value": 2.0}, {"grid": (1, 2, 4)}, {"options": {"fps": 1}}]
    hashes, pads = zip(*(identity(**change) for change in changes), strict=True)
    assert len(set(hashes)) == len(set(pads)) == len(changes)


@pytest.mark.parametrize(
    "source",
    [
        "https://cdn.example.com/pub",
        "https://CDN.example.com:443/pub/a%20b.png?x=../y",
        "http://img.example.com:8080/a.png",
        "file:///srv/media/a.png",
        "/srv/media/a.png",
        "data:image/png;base64,AAAA",
        "/9j/4AAQ",
    ],
)
def test_sources_under_a_prefix_or_inline(source):
    assert screened(PREFIXES, image_data=source).image_data == source


@pytest.mark.parametrize(
    "source",
    [
        "https://cdn.example.com/public/a.png",
        "https://cdn.example.com.evil.test/pub/a.png",
        "https://cdn.example.com@evil.test/pub/a.png",
        "https://me@cdn.example.com/pub/a.png",
        "https://evil.test\\@cdn.example.com/pub/a.png",
        "https://cdn.example.com:444/pub/a.png",
        "http://cdn.example.com/pub/a.png",
        "https://cdn.example.com/pub/../a.png",
        "https://cdn.example.com/pub/%2e%2e/a.png",
        "https://cdn.example.com/pub/%252e%252e%252fa.png",
        "https://cdn.example.com/pub/..;/a.png",
        "https://cdn.example.com/pub/.\t./a.png",
        "https://cdn.example.com/pub/..%5ca.png",
        "https://[cdn.example.com/pub/",
        "file:///srv/media/../key.png",
        "/srv/mediax/a",
        "/etc/passwd",
        "a.png",
    ],
)
@pytest.mark.parametrize("allowed", [PREFIXES, "inline"])
def test_sources_outside_the_prefixes(source, allowed):
    with pytest.raises(MediaError, match="only inline"):
        check_source(source, allowed)


def test_a_local_file_is_a_regular_one_within_its_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    for file in (folder / "a.png", tmp_path / "secret.png"):
        file.write_bytes(image(8))
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    os.mkfifo(folder / "pipe.png")
    intake = Intake((folder.as_uri(),), download=None)
    assert intake.take("image", str(folder / "a.png")) == str(folder / "a.png")
    for name in ("link.png", "pipe.png", "missing.png"):
        with pytest.raises(MediaError, match="can read"):
            intake.take("image", (folder / name).as_uri())


def test_bare_base64_is_never_handed_on_as_a_path():
    jpeg = base64.b64encode(image(8, "JPEG", "RGB")).decode()
    assert jpeg.startswith("/") and Intake("inline", None).take("image", jpeg).startswith("data:image/")


def test_decoded_sizes_are_bounded():
    intake, largest = Intake("any", None), image(8192)
    for _ in range(4):
        intake.take("image", largest)
    for full, data in [(intake, image(8)), (Intake("any", None), image(8193))]:
        with pytest.raises(MediaError, match="pixels"):
            full.take("image", data)
    check_frames(768, 1080, 1920)
    with pytest.raises(MediaError, match="frames"):
        check_frames(768, 4320, 7680)
    with wave.open(slow := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 2, 1, 0, "NONE", ""))
        audio.writeframes(struct.pack("<h", 1) * 20_000)
    for kind, data in [("audio", slow.getvalue()), ("video", b"ffconcat version 1.0\nfile a.mp4")]:
        with pytest.raises(MediaError, match=r"seconds|playlist"):
            Intake("any", None).take(kind, data)


@pytest.mark.parametrize(
    "fields",
    [
        {"image_data": {"format": "processor_output", "pixel_values": [[0.0]], "pad_value": 7}},
        {"audio_data": [{"format": "precomputed_embedding", "feature": [[0.0]], "url": "AAAA"}]},
        {"video_data": [[{"url": "AAAA", "hash": 7}]]},
        {"video_data": {"url": "AAAA", "preprocess_kwargs": {"size": {"shortest_edge": 10**9}}}},
        {"video_data": torch.zeros(1)},
        {"image_data": ["AAAA"] * 1025},
        {"mm_processor_kwargs": {"images_kwargs": {"max_slice_nums": 10**6}}},
        {"images_config": {"image_mode": 7}},
        {"video_config": {"fps": float("nan")}},
        {"max_dynamic_patch": 10**9},
        {"min_dynamic_patch": "1"},
    ],
)
def test_features_hashes_and_wild_options_are_refused_by_name(fields):
    with pytest.raises(MediaError, match=f"{next(iter(fields))}"):
        screened(**fields)


def test_known_options_pass_and_others_never_reach_a_processor():
    request = screened(mm_processor_kwargs={"max_pixels": 10**6, "device": "cuda:7"}, max_dynamic_patch=12)
    assert (request.mm_processor_kwargs, request.max_dynamic_patch) == ({"max_pixels": 10**6}, 12)


def test_a_text_only_model_ignores_media_and_refuses_features(site):
    prompt = site.prompt()
    plain = site.ask("acme", prompt).json()["output_ids"]
    for field in ("image_data", "video_data", "audio_data"):
        answer = site.ask("acme", prompt, **{field: "not an image"})
        assert answer.status_code == 400 or answer.json()["output_ids"] == plain
        features = site.ask("acme", prompt, **{field: {"format": "precomputed_embedding", "feature": [1]}})
        assert (features.status_code, field in features.text) == (400, True)
