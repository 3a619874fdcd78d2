"""Models for tests: tiny random ones that step in milliseconds, and one small real one."""

import copy
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import xxhash

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # At the usual 0.02 a random model ignores its context, and a wrong page would change no token.
    "initializer_range": 0.2,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "gqa": {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
    "mla": {
        "model_type": "deepseek_v3",
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
        "moe_layer_freq": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 4096,
        },
    },
}
_FAMILIES |= {
    "moe": _FAMILIES["mla"]
    | {
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_intermediate_size": 64,
        "tie_word_embeddings": False,
    },
    "sparse": _FAMILIES["mla"]
    | {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 3,  # the last becomes the draft
        "num_nextn_predict_layers": 1,
        "indexer_types": ["full", "shared", "full"],
        "index_topk": 32,
        "index_n_heads": 4,
        "index_share_for_mtp_iteration": True,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_intermediate_size": 64,
        "tie_word_embeddings": False,
    },
    "sliding_window": _FAMILIES["gqa"]
    | {
        "model_type": "mellum",
        "layer_types": ["sliding_attention", "full_attention"],
        "mlp_layer_types": ["dense", "dense"],
        "sliding_window": 32,
        "tie_word_embeddings": False,
    },
    "mamba": _FAMILIES["gqa"]
    | {
        "model_type": "falcon_h1",
        "mamba_d_ssm": 64,
        "mamba_n_heads": 2,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 64,
        "tie_word_embeddings": False,
    },
    "qwen3_5": _FAMILIES["gqa"]
    | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25},
    },
    "mamba_layers": {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 4,
        "layer_types": ["mamba", "attention"] * 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "attention_multiplier": 0.125,
        "mamba_expand": 1,
        "mamba_n_heads": 2,
        "mamba_d_head": 64,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "mamba_chunk_size": 64,
        "tie_word_embeddings": False,
    },
    "int4": _FAMILIES["gqa"]
    | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}},
    "eagle_draft": _FAMILIES["gqa"]
    | {"architectures": ["LlamaForCausalLMEagle"], "tie_word_embeddings": False},
    "eagle3_draft": _FAMILIES["gqa"]
    | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "tie_word_embeddings": False,
        "num_hidden_layers": 1,
        "draft_vocab_size": 64,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0]},
    },
    "minimax": _FAMILIES["gqa"]
    | {
        "num_hidden_layers": 3,
        "tie_word_embeddings": False,
        "served_as": {
            "model_type": "minimax_m2",
            "architectures": ["MiniMaxM3SparseForCausalLM"],
            "moe_layer_freq": [0, 0, 0],
            "dense_intermediate_size": 256,
            "qk_norm_type": "per_head",
            "sparse_attention_config": {
                "sparse_attention_freq": [0, 1, 1],
                "sparse_disable_index_value": [0, 0, 1],
                "sparse_num_index_heads": 1,
                "sparse_index_dim": 64,
                "sparse_block_size": 16,
                "sparse_topk_blocks": 3,
                "sparse_init_block": 0,
                "sparse_local_block": 1,
            },
        },
    },
    "deepseek_v4": _FAMILIES["gqa"]
    | {
        "vocab_size": 49216,
        "tie_word_embeddings": False,
        "served_as": {
            "model_type": "deepseek_v4",
            "architectures": ["DeepseekV4ForCausalLM"],
            "compress_ratios": [128, 4],
            "head_dim": 512,
            "index_head_dim": 128,
            "index_topk": 8,
            "sliding_window": 128,
            "num_nextn_predict_layers": 1,
            "dspark_block_size": 2,
            "dspark_markov_rank": 4,
            "dspark_noise_token_id": 0,
            "dspark_target_layer_ids": [1],
            "target_layer_ids": [1],  # SGLang first chooses its own, for which two layers are too few
        },
    },
    "dspark_draft": _FAMILIES["gqa"]
    | {
        "model_type": "qwen3",
        "architectures": ["Qwen3DSparkModel"],
        "num_hidden_layers": 1,
        "num_target_layers": 2,
        "block_size": 2,
        "markov_rank": 1,
        "markov_head_type": "vanilla",
        "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0]},
    },
    "vision": {
        "model_type": "qwen2_vl",
        "vocab_size": 49216,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]},
        "vision_config": {
            "depth": 1,
            "in_chans": 3,
            "embed_dim": 64,
            "hidden_size": 128,
            "num_heads": 1,
            "initializer_range": 0.2,
        },
        "vision_start_token_id": 49152,
        "vision_end_token_id": 49153,
        "image_token_id": 49154,
        "video_token_id": 49155,
    },
}

_CONVERTED = ("quantization_config", "architectures", "served_as")
"""Settings that transformers does not build: the saved model is converted."""


def real_model() -> Path:
    """Return SmolLM2's folder, downloading it once."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    patterns = ["*.json", "*.txt", "*.safetensors"]
    try:
        folder = Path(snapshot_download(REAL_MODEL, allow_patterns=patterns, local_files_only=True))
        if (folder / "model.safetensors").exists() and (folder / "tokenizer.json").exists():
            return folder
    except LocalEntryNotFoundError:
        pass
    return Path(snapshot_download(REAL_MODEL, allow_patterns=patterns))


def tiny_model(family: str = "gqa", **config: Any) -> Path:
    """Return the folder of a small seeded model with SmolLM2's tokenizer, building it once.

    `family` is "gqa" (Llama), "mla" (DeepSeek V3), "moe" ("mla" with experts), "sparse" (GLM 5, with a
    NEXTN draft that always proposes token 0), "sliding_window" (Mellum),
    "mamba" (Falcon-H1), "vision" (Qwen2-VL), "int4" ("gqa" in AWQ's format), "eagle_draft" (an EAGLE draft
    for "gqa"), "eagle3_draft" or "dspark_draft" (drafts that always propose token 100), or "qwen3_5" (with an
    MTP layer that proposes the last token again). "mamba_layers" (Granite 4) has four layers, of Mamba and
    attention in turn. `config` overrides its Hugging Face configuration.
    "minimax" (M3) and "deepseek_v4" run only with `serve(..., stand_ins=True)`.
    """
    if family not in _FAMILIES:
        raise ValueError(f"unknown model family {family!r}; choose from {', '.join(_FAMILIES)}")
    config = _COMMON | _FAMILIES[family] | config
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvguard"
    folder = cache / f"{family}-{xxhash.xxh64_hexdigest(json.dumps(config, sort_keys=True).encode())}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _build(Path(scratch, "model"), config)
            try:
                Path(scratch, "model").rename(folder)
            except OSError:
                if not folder.exists():  # otherwise a parallel run built the same model first
                    raise
    return folder


def _build(folder: Path, config: dict[str, Any]) -> None:
    import torch
    import transformers

    from kvguard.testing import checkpoints

    sees = "vision_config" in config
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    plain = {name: value for name, value in config.items() if name not in _CONVERTED}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(plain)))
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(real_model() / name, folder / name)
    if sees:
        checkpoints.add_image_processor(folder)
    if "quantization_config" in config:
        checkpoints.convert(folder, checkpoints.as_awq, quantization_config=config["quantization_config"])
    if "indexer_types" in config:
        saved = json.loads((folder / "config.json").read_text())
        lists = {name: saved[name][:-1] for name in ("indexer_types", "layer_types", "mlp_layer_types")}
        layers = config["num_hidden_layers"] - 1
        checkpoints.convert(folder, checkpoints.with_nextn_layer, num_hidden_layers=layers, **lists)
    if served_as := config.get("served_as"):
        sparse = "sparse_attention_config" in served_as
        if not sparse:
            checkpoints.add_deepseek_chat_tokens(folder)
        checkpoints.convert(folder, checkpoints.as_minimax if sparse else lambda same, _: same, **served_as)
    if config["model_type"] == "qwen3_5_text":
        checkpoints.convert(folder, checkpoints.with_mtp_layer, full_attention_interval=2)
    elif "markov_rank" in config:
        checkpoints.convert(folder, checkpoints.as_dspark_draft, architectures=config["architectures"])
    elif "architectures" in config:
        as_draft = checkpoints.as_eagle3_draft if "eagle_config" in config else checkpoints.as_eagle_draft
        checkpoints.convert(folder, as_draft, architectures=config["architectures"])
