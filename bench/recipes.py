"""The level that each of a file's launch commands gets, and what is in its way, as `kvguard check` tells it.

python bench/recipes.py RECIPES.json [--fetch]        writes bench/out/recipes.json

The file is a list of objects with `name`, `model`, `pool`, `flags` and `env`. `pool` is a key of `STAND_INS`.
Nothing is launched.
"""

import argparse
import dataclasses
import json
import logging
import os
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

from kvguard.cli.launch import GUARD_FLAGS, MODEL_FLAGS, value
from kvguard.policy import Policy
from kvguard.policy.files import create
from kvguard.sglang.flags.obstacle import Cause, Level
from kvguard.sglang.preflight.hardware import GPUS

_GQA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_hidden_layers": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 1 << 20,
    "dtype": "bfloat16",
}
_MLA = _GQA | {"num_attention_heads": 128, "num_key_value_heads": 128, "num_nextn_predict_layers": 1}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"] * 4, "sliding_window": 128}
_COMPRESSED = {"compress_ratios": [4, 128] * 4, "sliding_window": 128, "head_dim": 512}
_COMPRESSED |= {"dspark_block_size": 5, "dspark_markov_rank": 256, "dspark_target_layer_ids": [5, 6, 7]}
_SPARSE = {"sparse_attention_config": {"sparse_attention_freq": [0, 1] * 4, "sparse_block_size": 128}}


def _config(model_type: str, architecture: str, sizes: dict[str, Any]) -> dict[str, Any]:
    return sizes | {"model_type": model_type, "architectures": [architecture]}


STAND_INS = {
    "mha": _config("qwen3_moe", "Qwen3MoeForCausalLM", _GQA),
    "mla": _config("deepseek_v3", "DeepseekV3ForCausalLM", _MLA),
    "dsa": _config("glm_moe_dsa", "GlmMoeDsaForCausalLM", _MLA | _INDEXER),
    "swa": _config("gpt_oss", "GptOssForCausalLM", _GQA | _LAYERS),
    "mamba": _config("qwen3_next", "Qwen3NextForCausalLM", _GQA | {"full_attention_interval": 4}),
    "dsv4": _config("deepseek_v4", "DeepseekV4ForCausalLM", _MLA | _INDEXER | _COMPRESSED),
    "minimax_sparse": _config("minimax_m2", "MiniMaxM3SparseForCausalLM", _GQA | _SPARSE),
}
"""For each kind of pool, the configuration of a made-up model that has it."""
_DRAFT = _config("llama", "LlamaForCausalLMEagle3", _GQA | {"num_hidden_layers": 1})
_DRAFT_FLAGS = ("--speculative-draft-model-path", "--speculative-draft-model")

_CLUSTER = {
    "PARALLELISM_SIZE": "16",
    "LWS_GROUP_SIZE": "2",
    "LWS_WORKER_INDEX": "0",
    "LWS_LEADER_ADDRESS": "127.0.0.1",
}
"""What Kubernetes would put in place of `$(NAME)`, for two nodes of eight GPUs."""
_OPERATOR = {"KVGUARD_PREFILL_SERVERS": "127.0.0.1:8998"}
"""What kvguard needs of anyone who disaggregates, beside a policy."""

_SUCCESSORS = {
    "--cuda-graph-bs": "--cuda-graph-bs-decode",
    "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode",
    "--disable-cuda-graph": "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled",
    "--disable-fast-image-processor": "--image-processor-backend pil",
    "--enable-deepep-moe": "--moe-a2a-backend deepep",
    "--enable-dp-attention": "",  # and --attn-dp-size takes the place of `_DP_FLAGS`
    "--enable-flashinfer-allreduce-fusion": "--flashinfer-allreduce-fusion-backend auto",
    "--prefill-round-robin-balance": "",
}
"""Where the installed SGLang no longer takes one of these, the command is judged again with its successor."""
_DP_FLAGS = ("--dp", "--dp-size", "--data-parallel-size")


def read(path: Path) -> list[dict[str, Any]]:
    try:
        recipes = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path}: {error}") from None
    needed = {"name", "model", "pool", "flags", "env"}
    if not isinstance(recipes, list) or not all(isinstance(r, dict) and needed <= r.keys() for r in recipes):
        raise SystemExit(f"{path}: it must be a list of objects with {', '.join(sorted(needed))}")
    if unknown := {recipe["pool"] for recipe in recipes} - STAND_INS.keys():
        raise SystemExit(f"{path}: `pool` must be one of {', '.join(STAND_INS)}, not {sorted(unknown)}")
    return recipes


def is_on_hub(name: str) -> bool:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except Exception:  # The hub's errors have no common base.
        return False
    return True


def folder_with(config: dict[str, Any], scratch: Path) -> str:
    folder = tempfile.mkdtemp(dir=scratch)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def judge(recipe: dict[str, Any], policy: Policy, scratch: Path, fetch: bool) -> dict[str, Any]:
    from kvguard.sglang.preflight.command import judge_command

    known = _CLUSTER | {"MODEL_PATH": recipe["model"]}
    flags = [re.sub(r"\$\((\w+)\)", lambda m: known.get(m[1], m[0]), flag) for flag in recipe["flags"]]
    draft = value(flags, *_DRAFT_FLAGS)
    is_real = fetch and all(map(is_on_hub, filter(None, [recipe["model"], draft])))
    if not is_real:
        flags += [MODEL_FLAGS[0], folder_with(STAND_INS[recipe["pool"]], scratch)]
        flags += [_DRAFT_FLAGS[0], folder_with(_DRAFT, scratch)] if draft else []
    gpu = next((word for word in recipe["name"].split() if word in GPUS), "h100")
    with mock.patch.dict(os.environ, _OPERATOR | recipe["env"]):
        published = report = judge_command([*flags, *GUARD_FLAGS], policy, gpu)
        rejected = {obstacle.passed for obstacle in published.obstacles if obstacle.cause is Cause.SGLANG}
        if outdated := sorted(rejected & _SUCCESSORS.keys()):
            report = judge_command([*updated(flags, outdated), *GUARD_FLAGS], policy, gpu)
    return {
        "name": recipe["name"],
        "gpu": gpu,
        "config": "its own config.json" if is_real else f"a stand-in for pool `{recipe['pool']}`",
        "level_as_published": published.level,
        "updated": outdated,
        "level": report.level,
        "obstacles": [dataclasses.asdict(found) | {"line": str(found)} for found in report.obstacles],
    }


def updated(flags: list[str], outdated: list[str]) -> list[str]:
    if "--enable-dp-attention" in outdated:
        flags = ["--attn-dp-size" if flag in _DP_FLAGS else flag for flag in flags]
    return [word for flag in flags for word in (_SUCCESSORS[flag].split() if flag in outdated else [flag])]


def totals(rows: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    def levels(key: str) -> dict[str, int]:
        return {level: sum(row[key] is level for row in rows) for level in Level}

    causes = (name for row in rows for name in {f"{o['feature']} ({o['cause']})" for o in row["obstacles"]})
    return {
        "level, as published": levels("level_as_published"),
        f"level, with outdated flags replaced in {sum(bool(r['updated']) for r in rows)}": levels("level"),
        "model": Counter(row["config"].partition(" for pool")[0] for row in rows),
        "commands with each obstacle, after that": dict(Counter(causes).most_common()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", type=Path)
    parser.add_argument(
        "--fetch",
        action="store_true",
        help="use each model's config.json from Hugging Face; --trust-remote-code then runs its code",
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "recipes.json")
    options = parser.parse_args()
    recipes = read(options.recipes)
    os.environ.pop("KVGUARD_POLICY", None)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    from kvguard.sglang.preflight.command import prepare
    from kvguard.sglang.versions import VERSION

    if installed := prepare():
        raise SystemExit(str(installed[0]))
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        policy = Policy.load(create(scratch, ["acme"]).path)
        for recipe in recipes:
            rows.append(row := judge(recipe, policy, Path(scratch), options.fetch))
            print(f"{row['level']:16}{row['name']} (as on {row['gpu']}, with {row['config']})")
            if row["updated"]:
                print(f"    after replacing {', '.join(row['updated'])}, which this SGLang rejects")
            for obstacle in row["obstacles"]:
                print(f"    - {obstacle['line']}")
    print(f"\n{len(rows)} commands on SGLang {VERSION}")
    for heading, counts in totals(rows).items():
        print(f"\n{heading}:", *(f"{count:4}  {name}" for name, count in counts.items()), sep="\n")
    options.out.parent.mkdir(exist_ok=True)
    options.out.write_text(
        json.dumps({"sglang": VERSION, "totals": totals(rows), "commands": rows}, indent=2)
    )


if __name__ == "__main__":
    main()
