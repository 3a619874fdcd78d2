"""SGLang's own Triton kernels, as a baseline that loads where SGLang is not installed.

python bench/stock.py      # where it is installed: copies three files into bench/out/stock
"""

import importlib.metadata
import importlib.util
import math
import shutil
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "out" / "stock"
_KERNELS = Path("sglang/kernels/ops/attention")
_FILES = ("decode_attention.py", "extend_attention.py", "score_mod.py")
# All that those files ask of the rest of SGLang. They read `envs` only on AMD GPUs.
_STAND_INS = {
    "sglang/__init__.py": "",
    "sglang/srt/environ.py": "envs = None\n",
    "sglang/srt/utils.py": (
        "import torch\n"
        "is_cuda = torch.cuda.is_available\n"
        "is_hip = is_gfx95_supported = is_gfx1250_supported = lambda: False\n"
        "get_device_core_count = lambda i=0: torch.cuda.get_device_properties(i).multi_processor_count\n"
    ),
}


def fetch() -> None:
    spec = importlib.util.find_spec("sglang")
    if spec is None:
        raise SystemExit(
            f"{FOLDER} is missing: run bench/stock.py where SGLang is installed, and copy it here"
        )
    (FOLDER / _KERNELS).mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        shutil.copyfile(Path(spec.origin).parent.parent / _KERNELS / name, FOLDER / _KERNELS / name)
    for name, text in _STAND_INS.items():
        (FOLDER / name).parent.mkdir(exist_ok=True)
        (FOLDER / name).write_text(text)
    (FOLDER / "VERSION").write_text(importlib.metadata.version("sglang"))


def use() -> str:
    """Make `import sglang` find the copy, fetching it if need be. Return its version."""
    if not (FOLDER / "VERSION").exists():
        fetch()
    sys.path.insert(0, str(FOLDER))
    return (FOLDER / "VERSION").read_text()


def pretend_gpu(sm: int) -> None:
    """Make stock's extend choose the tiles that it would on that GPU."""
    from sglang.kernels.ops.attention import extend_attention

    extend_attention._is_cuda, extend_attention.CUDA_CAPABILITY = True, divmod(sm, 10)


def split_counts(batch, cores: int) -> tuple[int, int]:
    """Return how many splits SGLang gives a batch of equal lengths, and how many it has room for."""
    layer = batch.layer
    room = min(2 ** math.ceil(math.log2(cores)), 256) if batch.kv.is_latent else 8
    programs = len(batch.kv.rows) * math.ceil(layer.heads / min(16, layer.heads // layer.kv_heads))
    wanted = cores * max(1, math.log2(int(batch.kv.ends.max()) / 64))
    return min(math.ceil(wanted / programs), room), room


def attend(batch, splits, dependent_launch=False):
    """Run a `kvguard_kernels.testing` batch through stock's kernels, as SGLang's Triton backend does."""
    from sglang.kernels.ops.attention import decode_attention, extend_attention

    layer, kv, q = batch.layer, batch.kv, batch.q
    out = q.new_empty((*q.shape[:2], layer.value_size))
    options = {"logit_cap": layer.logit_cap, "page_size": layer.page_size}
    if batch.new is None:
        decode_attention.decode_attention_fwd(
            *(q, kv.k, kv.v, out, kv.indptr, kv.indices, splits.values, splits.weights, splits.counts),
            *(splits.values.shape[2], layer.scale, kv.k_scale, kv.v_scale),
            has_mla=kv.is_latent,
            use_pdl=dependent_launch,
            **options,
        )
    else:
        extend_attention.extend_attention_fwd(
            *(q, *batch.new, out, kv.k, kv.v, batch.q_indptr, kv.indptr, kv.indices, None, True, None),
            *(batch.max_new_tokens, kv.k_scale, kv.v_scale, layer.scale),
            sliding_window_size=layer.window or -1,
            **options,
        )
    return out


if __name__ == "__main__":
    fetch()
    print(FOLDER)
