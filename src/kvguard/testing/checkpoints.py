"""Turning a saved tiny model into the kinds of checkpoint that transformers does not write."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Weights = dict[str, torch.Tensor]

_IMAGE_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_CHAT_MARKS = ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
"""Where AWQ keeps each of eight neighbouring columns in an int32."""


def convert(folder: Path, change: Callable[[Weights, Any], Weights], **settings: Any) -> None:
    config = json.loads((folder / "config.json").read_text()) | settings
    weights = change(load_file(folder / "model.safetensors"), config)
    save_file({name: w.contiguous().clone() for name, w in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def as_awq(weights: Weights, config: Any) -> Weights:
    """Round every projection to four bits, around a zero point of 8."""
    converted = {}
    for name, weight in weights.items():
        if not name.endswith("_proj.weight"):
            converted[name] = weight
            continue
        groups = torch.unflatten(weight.T, 0, (-1, config["quantization_config"]["group_size"]))
        scales = groups.abs().amax(1) / 7
        stem = name.removesuffix("weight")
        converted[f"{stem}qweight"] = _pack((groups / scales[:, None]).round().flatten(0, 1) + 8)
        converted[f"{stem}qzeros"] = _pack(torch.full_like(scales, 8))
        converted[f"{stem}scales"] = scales.half()
    return converted


def _pack(levels: torch.Tensor) -> torch.Tensor:
    return (torch.unflatten(levels.long(), 1, (-1, 8)) << torch.tensor(_AWQ_SHIFTS)).sum(2).int()


def as_eagle_draft(weights: Weights, config: Any) -> Weights:
    """Run the target's own layers on the token alone, so that some drafts are right and some are not."""
    draft = {name.removeprefix("model."): weight for name, weight in weights.items()}
    del draft["norm.weight"], draft["layers.0.input_layernorm.weight"]
    # A draft has no first norm, so this brings an embedding to about unit size.
    width = config["hidden_size"]
    draft["fc.weight"] = torch.eye(width, 2 * width) / config["initializer_range"]
    draft["fc.bias"] = torch.zeros(width)
    return draft


def as_eagle3_draft(weights: Weights, config: Any) -> Weights:
    """Map the draft's whole vocabulary to token 100, so that a logit bias decides how much is accepted."""
    draft = {name.removeprefix("model."): weight for name, weight in weights.items()}
    for projection in "qkv":  # which read the token's embedding and the target's hidden state
        name = f"layers.0.self_attn.{projection}_proj.weight"
        draft[name] = draft[name].repeat(1, 2) / 2
    draft["layers.0.hidden_norm.weight"] = torch.ones(config["hidden_size"])
    draft["fc.weight"] = torch.eye(config["hidden_size"])
    draft["lm_head.weight"] = draft["lm_head.weight"][: config["draft_vocab_size"]]
    draft["d2t"] = 100 - torch.arange(config["draft_vocab_size"])
    return draft


def with_nextn_layer(weights: Weights, config: Any) -> Weights:
    """Make the layer after the last a draft whose logits are all 0, so that it proposes token 0."""
    width, layer = config["hidden_size"], f"model.layers.{config['num_hidden_layers']}"
    return weights | {
        f"{layer}.eh_proj.weight": torch.eye(width).repeat(1, 2),
        f"{layer}.enorm.weight": torch.ones(width),
        f"{layer}.hnorm.weight": torch.ones(width),
        f"{layer}.shared_head.norm.weight": torch.zeros(width),
    }


def as_minimax(weights: Weights, config: Any) -> Weights:
    """Give a Llama the norms and the index projections of MiniMax M3."""
    sparse, seeded = config["sparse_attention_config"], torch.Generator().manual_seed(0)
    width, hidden = sparse["sparse_index_dim"], config["hidden_size"]  # of the one index head
    added: Weights = {}
    for layer, is_sparse in enumerate(sparse["sparse_attention_freq"]):
        stem = f"model.layers.{layer}.self_attn"
        added |= {f"{stem}.{name}_norm.weight": torch.ones(config["head_dim"]) for name in "qk"}
        if is_sparse:
            added |= {f"{stem}.index_{name}_norm.weight": torch.ones(width) for name in "qk"}
            for name in "qk" if sparse["sparse_disable_index_value"][layer] else "qkvo":
                weight = torch.randn(width, hidden, generator=seeded) * config["initializer_range"]
                added[f"{stem}.index_{name}_proj.weight"] = weight.T if name == "o" else weight
    return weights | added


def add_deepseek_chat_tokens(folder: Path) -> None:
    """SGLang renders DeepSeek V4's chats itself, and does not start without these."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    marks = [f"<{_BAR}{mark}{_BAR}>" for mark in _CHAT_MARKS]
    tokenizer.add_tokens([*marks, f"{_BAR}DSML{_BAR}", "<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(folder)


def as_dspark_draft(weights: Weights, config: Any) -> Weights:
    """Have the Markov head choose token 100, so that a logit bias decides how much is accepted."""
    draft = {name.removeprefix("model."): weight for name, weight in weights.items()}
    draft["fc.weight"] = torch.eye(config["hidden_size"])
    draft["hidden_norm.weight"] = torch.ones(config["hidden_size"])
    draft["markov_head.markov_w1.weight"] = torch.ones(config["vocab_size"], 1)
    draft["markov_head.markov_w2.weight"] = (torch.arange(config["vocab_size"])[:, None] == 100) * 100.0
    return draft


def with_mtp_layer(weights: Weights, config: Any) -> Weights:
    """Add a copy of the last layer, with an input in which the token's embedding drowns all else."""
    weights = {name.replace(".language_model.", "."): weight for name, weight in weights.items()}
    last, width = "model.layers.1.", config["hidden_size"]
    mtp = {name.replace(last, "mtp.layers.0."): weight for name, weight in weights.items() if last in name}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        mtp[f"mtp.{norm}.weight"] = torch.zeros(width)  # these norms add 1 to their weight
    mtp["mtp.fc.weight"] = torch.eye(width, 2 * width) * 100
    return weights | mtp


def add_image_processor(folder: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(_IMAGE_TOKENS, special_tokens=True)
    transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    ).save_pretrained(folder)
