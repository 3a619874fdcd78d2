"""Writes a seeded Llama and a tokenizer for it, with no network."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# The standard deviation of a projection's output, where it is not 1. At the usual scale a random model
# ignores its context, and a wrong page would change no token.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "o_proj": 3.0, "lm_head": 3.0}


class Shape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int
    vocabulary: int


TINY = Shape(1, 2, 1, 64, 128, 512)
SMALL = Shape(2, 8, 2, 128, 2048, 2048)
LARGE = Shape(32, 32, 4, 128, 11008, 32000)
"""Six billion parameters. Two servers of it, with 64 requests of 8,192 tokens in FP8 each, take 60 GB."""


def prompt(seed: int, length: int) -> list[int]:
    """Return tokens that every model has."""
    return random.Random(seed).choices(range(len(_SPECIAL), TINY.vocabulary), k=length)


def write(folder: Path, shape: Shape) -> None:
    folder.mkdir()
    _write_description(folder, shape)
    _write_weights(folder, shape)


def _write_description(folder: Path, shape: Shape) -> None:
    words = [*_SPECIAL.values(), *(f"w{number}" for number in range(len(_SPECIAL), shape.vocabulary))]
    tokenizer = Tokenizer(
        models.WordLevel({word: at for at, word in enumerate(words)}, _SPECIAL["unk_token"])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **_SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "hidden_size": shape.heads * shape.head_size,
        "intermediate_size": shape.inner,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": False,
        "bos_token_id": words.index(_SPECIAL["bos_token"]),
        "eos_token_id": words.index(_SPECIAL["eos_token"]),
        "dtype": "float16",
    }
    (folder / "config.json").write_text(json.dumps(config))


def _write_weights(folder: Path, shape: Shape) -> None:
    generator, width = np.random.default_rng(0), shape.heads * shape.head_size
    kv_width, ones = shape.kv_heads * shape.head_size, np.ones(width, np.float16)

    def normal(rows: int, columns: int, deviation: float) -> np.ndarray:
        return (generator.standard_normal((rows, columns), np.float32) * deviation).astype(np.float16)

    def projections(sizes: dict[str, tuple[int, int]]) -> dict[str, np.ndarray]:
        gains = {name: _GAINS.get(name.rpartition(".")[2], 1.0) for name in sizes}
        return {name: normal(*size, gains[name] / size[1] ** 0.5) for name, size in sizes.items()}

    def save(file: str, prefix: str, weights: dict[str, np.ndarray]) -> None:
        named = {f"{prefix}{name}.weight": weight for name, weight in weights.items()}
        save_file(named, folder / f"{file}.safetensors", metadata={"format": "pt"})

    ends = {"model.embed_tokens": normal(shape.vocabulary, width, 1.0), "model.norm": ones}
    save("ends", "", ends | projections({"lm_head": (shape.vocabulary, width)}))
    sizes = {f"self_attn.{name}_proj": (width if name in "qo" else kv_width, width) for name in "qkvo"}
    sizes |= {f"mlp.{name}_proj": (shape.inner, width) for name in ("gate", "up")}
    sizes["mlp.down_proj"] = width, shape.inner
    norms = {f"{name}_layernorm": ones for name in ("input", "post_attention")}
    # Two layers take turns, since drawing billions of numbers would take a minute.
    layers = [projections(sizes) | norms for _ in range(2)]
    for number in range(shape.layers):
        save(f"layer{number}", f"model.layers.{number}.", layers[number % 2])
