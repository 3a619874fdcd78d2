"""A server argument that kvguard cannot guard stops the start."""

from pathlib import Path

import pytest
from sglang.srt.server_args import ServerArgs

from kvguard import UnguardedError
from kvguard.sglang import versions
from kvguard.sglang.flags import features, support


def arguments(**fields):
    return ServerArgs(model_path="unused", **{"radix_cache_backend": "kvguard"} | fields)


def test_default_arguments_pass():
    features.check(arguments())
    assert "Overlap scheduler" in features.in_force(arguments())


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"radix_cache_backend": None}, "without --radix-cache-backend kvguard"),
        ({"speculative_algorithm": "NGRAM"}, "NGRAM.*one corpus"),
        ({"kv_events_config": "{}"}, "--kv-events-config.*token ids and salts"),
        ({"pp_size": 2, "use_ray": True}, "--use-ray.*; and --pp-size"),
        ({"api_key": "hunter2"}, "--api-key.*belong in the policy"),
    ],
)
def test_a_refusal_names_the_flag_and_the_reason(fields, named):
    with pytest.raises(UnguardedError, match=named) as refusal:
        features.check(arguments(**fields))
    assert "hunter2" not in str(refusal.value)


def test_the_rust_server_is_refused(monkeypatch):
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    with pytest.raises(UnguardedError, match="SGLANG_RUST_SERVER"):
        features.check(arguments())


def test_the_table_asks_only_for_arguments_that_sglang_has():
    """A misspelt or renamed one would read as switched off."""
    asked = set()
    for feature in features.FEATURES:
        feature.is_on(asked.add)
    gone_in_1_0 = {"enable_pdmux", "smg_grpc_mode", "enable_dp_attention"}
    unknown = {name for name in asked if not hasattr(arguments(), name)}
    assert unknown <= (gone_in_1_0 if versions.IS_1_0 else {"hicache_storage_key_scheme"})


def test_every_feature_is_tested_or_refused_and_the_docs_say_which():
    assert all(bool(feature.tested) != bool(feature.refused) for feature in features.FEATURES)
    assert support.as_markdown() in (Path(__file__).parents[2] / "docs/support.md").read_text()
