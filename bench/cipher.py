"""PageCipher's rate as a fraction of the `cryptography` library's raw AES-256-GCM, in CPU time.

python bench/cipher.py        writes bench/out/cipher.json; exits with 1 below the target
"""

import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cryptography
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvguard.policy.cipher import PageCipher

TARGET = 0.8
ROUNDS = 21
BYTES_A_ROUND = 32 * 2**20
# Bytes of 16-bit KV a token, over all layers.
LLAMA_8B = 32 * 2 * 8 * 128 * 2
DEEPSEEK_V3 = 61 * (512 + 64) * 2
PAGES = {
    "DeepSeek V3, 1 token": DEEPSEEK_V3,
    "Llama 3 8B, 1 token": LLAMA_8B,
    "Llama 3 8B, 16 tokens": 16 * LLAMA_8B,
    "DeepSeek V3, 64 tokens": 64 * DEEPSEEK_V3,
    "Llama 3 8B, 64 tokens": 64 * LLAMA_8B,
}


def rate(call: Callable[[], object], size: int) -> float:
    repeats = BYTES_A_ROUND // size
    start = time.process_time()
    for _ in range(repeats):
        call()
    return repeats * size / (time.process_time() - start) / 1e9


def compare(ours: Callable[[], object], raw: Callable[[], object], size: int) -> dict[str, object]:
    pairs = [(rate(ours, size), rate(raw, size)) for _ in range(ROUNDS)]
    low, median, high = statistics.quantiles([mine / theirs for mine, theirs in pairs], n=4)
    return {
        "gb_per_s": round(statistics.median(mine for mine, _ in pairs), 2),
        "raw_gb_per_s": round(statistics.median(theirs for _, theirs in pairs), 2),
        "ratio": round(median, 3),
        "ratio_quartiles": [round(low, 3), round(high, 3)],
    }


def measure(size: int) -> dict[str, dict[str, object]]:
    key, nonce, name = os.urandom(32), os.urandom(12), os.urandom(32).hex()
    page, into = os.urandom(size), bytearray(size)
    cipher, raw = PageCipher(key, b"bench"), AESGCM(key)
    stored, raw_stored = cipher.encrypt(name, page), raw.encrypt(nonce, page, None)
    return {
        "encrypt": compare(lambda: cipher.encrypt(name, page), lambda: raw.encrypt(nonce, page, None), size),
        "decrypt": compare(
            lambda: cipher.decrypt(name, stored, into),
            lambda: raw.decrypt_into(nonce, raw_stored, None, into),
            size,
        ),
    }


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )


def main() -> int:
    rows = [
        {"page": page, "bytes": size, "operation": operation, **figures}
        for page, size in PAGES.items()
        for operation, figures in measure(size).items()
    ]
    for row in rows:
        print("{page:24} {operation}  {gb_per_s:5.2f} GB/s  {ratio:.2f} of raw".format(**row))
    met = all(row["ratio"] >= TARGET for row in rows)
    out = Path(__file__).parent / "out" / "cipher.json"
    out.parent.mkdir(exist_ok=True)
    setting = {"cpu": processor(), "cryptography": cryptography.__version__, "rounds": ROUNDS}
    out.write_text(json.dumps({**setting, "target": TARGET, "met": met, "results": rows}, indent=2) + "\n")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
