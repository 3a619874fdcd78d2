"""Prints docs/support.md from the table of features."""

from kvguard.sglang.flags.features import FEATURES, MODELS

_PAGE = """# Support

kvguard is tested with SGLang 0.5.23 and 1.0.1, and refuses any other version. To run one anyway, pass
`make test-all` with it, then set `KVGUARD_ALLOW_UNTESTED_SGLANG` to its exact number. On 1.0.1, CI runs the
quick tests of the server, the front and the properties, and HiCache's races and stored format. The tests of
the other deployments and of fused attention pass there too, with `PYTHONPATH=$PWD/.venv/sglang-1.0.1`, but
CI has no time for them.

Every test below ran on a CPU, on tiny random models. None ran on a GPU, so none covers CUDA graphs or the
FlashAttention and FlashInfer backends. [Disaggregation](disaggregation.md) and [HiCache](hicache.md) have
pages of their own.

## Models

| Kind | Tested with |
|---|---|
{models}

A model with any other KV pool does not start, unless the policy has `check_pages = false`. Namespaces then
stay apart, but bookkeeping faults go unnoticed and an unknown pool is not scrubbed. The log and `given_up`
in the status say so. Hybrids cannot have reservations. Public prefixes cannot be used with hybrids or EAGLE.

## Guarded

| Feature | Flag | Tested with |
|---|---|---|
{guarded}

## Refused at start

| Feature | Flag | Why |
|---|---|---|
{refused}"""


def as_markdown() -> str:
    return _PAGE.format(
        models="\n".join(f"| {kind} | {tested} |" for kind, tested in MODELS.items()),
        guarded="\n".join(f"| {f.name} | `{f.flag}` | {f.tested} |" for f in FEATURES if not f.refused),
        refused="\n".join(f"| {f.name} | `{f.flag}` | {f.refused} |" for f in FEATURES if f.refused),
    )


if __name__ == "__main__":
    print(as_markdown())
