"""What `check_bytes` costs on a CPU, in memory and in time.

python bench/check_bytes.py

It records and compares one request's pages, in turns with a copy of the same pages, in CPU time. A CPU runs
the torch version of the kernel; bench/gpu.py times Triton's.
"""

import argparse
import time
from collections.abc import Callable

import torch
from paired import Ratio
from results import save

from kvguard.pages.checksum import Checksums

BUFFERS, TOKEN_BYTES = 64, 2048  # Llama 3 8B in BF16


def seconds(call: Callable[[], object]) -> float:
    began = time.process_time()
    call()
    return time.process_time() - began


def measure(tokens: int, pairs: int) -> dict:
    torch.set_num_threads(1)
    buffers = [
        torch.randint(2**31, (tokens + 1, TOKEN_BYTES // 4), dtype=torch.int32) for _ in range(BUFFERS)
    ]
    checksums, pages = Checksums(buffers), 1 + torch.randperm(tokens)
    copies = [buffer[pages] for buffer in buffers]

    def compare() -> bool:
        return bool(checksums.check(pages[None].int(), torch.tensor([0]), [tokens], 1)[:, :, 0].any())

    calls = {
        "record": lambda: checksums.record(pages),
        "compare": compare,
        "copy": lambda: [
            torch.index_select(b, 0, pages, out=c) for b, c in zip(buffers, copies, strict=True)
        ],
    }
    turns = [{name: seconds(call) for name, call in calls.items()} for _ in range(pairs + 1)]
    times = {name: [turn[name] for turn in turns[1:]] for name in calls}
    intact = not compare()
    buffers[-1][-1, -1] ^= 1
    if not intact or not compare():
        raise RuntimeError("the comparison does not tell a flipped bit from none")
    return {
        "bytes_read_a_token": sum(buffer[0].nbytes for buffer in buffers),
        "table_bytes_a_page": checksums.recorded.nbytes / len(buffers[0]),
        "milliseconds": {name: round(1e3 * sum(spent) / pairs, 1) for name, spent in times.items()},
        "to_copy": {name: Ratio.of(times[name], times["copy"]).as_json() for name in ("record", "compare")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=256, choices=range(2, 8001), metavar="N")
    parser.add_argument("--pairs", type=int, default=20, choices=range(2, 1001), metavar="N")
    options = parser.parse_args()
    save("check_bytes", {"tokens": options.tokens, **measure(options.tokens, options.pairs)})


if __name__ == "__main__":
    main()
