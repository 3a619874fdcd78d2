"""Prints docs/support.md from the tables."""

import re

from kvguard.sglang.flags.conditions import When, flag_of
from kvguard.sglang.flags.features import REVIEWED
from kvguard.sglang.flags.guarded import FEATURES, GUARDED, MODELS
from kvguard.sglang.flags.harmless import HARMLESS
from kvguard.sglang.flags.obstacle import Cause
from kvguard.sglang.flags.refused import REFUSALS, Refusal
from kvguard.sglang.flags.tested import COLUMNS, NOT_RUN, REFUSED, RUNS

_PAGE = """\
# Support

kvguard is tested with SGLang 0.5.23 and 1.0.1, and refuses any other version. To run one anyway, pass
`make test-all` with it, then set `KVGUARD_ALLOW_UNTESTED_SGLANG` to its exact number.
[CONTRIBUTING.md](../CONTRIBUTING.md) says which tests run on each version.

Every test below ran on a CPU, on tiny random models. None ran on a GPU, so none covers the FlashAttention
and FlashInfer backends, and CUDA graphs ran only on [a simulated device](simulated-cuda.md).
[Disaggregation](disaggregation.md) and [HiCache](hicache.md) have pages of their own.

## Levels

[`kvguard check -- FLAGS`](cli.md#checking-a-launch) tells a launch's level, with no GPU and no weights.

| Level | Meaning |
|---|---|
| guarded | Pages are checked, and every guarantee holds that the policy has not switched off. |
| namespaces only | It needs or has `check_pages = false`. Bookkeeping faults go unnoticed (G3, G4). |
| refused | It does not start. |

## Models

| Kind | Tested with |
|---|---|
{models}

The level goes by the kind of KV pool, and not by the model's name. Any other kind gets namespaces only. So do
encoder-decoder models, KV types with block scales, models with both sliding windows and Mamba layers or with
windows in every layer, and Mamba with `extra_buffer_lazy` or INT8 checkpoints. A pool that kvguard does not
know, such as DeepSeek V4.1's, is not scrubbed either. The log and `given_up` in the status say what is given
up.

Fused attention needs a plain MHA or MLA pool. Hybrids cannot have `check_bytes`, and have HiCache only
without storage, speculation, disaggregation or attention data parallelism. Whether a hybrid's
[second pool has room](how-it-works.md#eviction) for reservations and public prefixes shows only at the start.

## Models against features

A link leads to the test that runs the two together in a real server, with an injected fault, and names its
case. *Not run* means that they start as guarded, since each has a test of its own, but no test runs both.
Some cases run in `make test-matrix` and not in CI.

{runs}

## Guarded

| Feature | Flag | Tested with |
|---|---|---|
{features}

## Refused at start

The error has a line for each obstacle: what you passed, the feature, the reason and the remedy. If SGLang
derived the setting from another flag or from the model, the line says so.

An *unsafe* feature would leak, or break another guarantee, whether pages are checked or not. Of an
*untested* one kvguard cannot check the pages, and no test with a real server shows yet that namespaces stay
apart. Both are refused under any policy.

The table has the refusals that depend on flags alone. Others depend on the model or the policy, such as
`on_violation = "log"` with HiCache. Each feature's page names those, and `kvguard check` finds them.

| Feature | Flag | Why | Cause | Remedy |
|---|---|---|---|---|
{refusals}

## How flags are classified

Every server argument of both versions is refused, guarded or harmless, and a test fails on one that is none
of these. A model made the classification from SGLang's help texts and, where an argument could touch a
guarantee, from its source. Most accepted arguments have never run under kvguard: [Guarded](#guarded) lists
those that have.

kvguard checks the values that SGLang has resolved, so aliases, `--config` files and `Engine`'s keywords are
covered. It checks before any model is loaded, and again in each scheduler before it serves. Of SGLang's
environment variables, it checks only those above and a few that change a hybrid's pools.

[The guarded arguments](../src/kvguard/sglang/flags/guarded.py) are grouped by their guard:

{guarded}

[The harmless arguments](../src/kvguard/sglang/flags/harmless.py) are grouped by the reason:

{harmless}

## Unknown flags and values

A later SGLang or a plugin can add an argument. If you or SGLang set it to anything but its default, the start
stops. So does an unlisted value of [an argument whose values matter](../src/kvguard/sglang/flags/choices.py),
such as a new attention backend or schedule policy. `KVGUARD_ALLOW_UNTESTED_SGLANG` lifts neither check. A new
feature that is on by default is not noticed.

If you have read what the argument or value does, and it breaks no
[guarantee](../threat_model/README.md#guarantees), name it:

```sh
export {reviewed}=enable_new_kernel,attention_backend=new_backend
```

The server then logs a warning for each. Nothing in the table of refusals can be allowed this way."""


def as_markdown() -> str:
    return _PAGE.format(
        models="\n".join(f"| {kind} | {tested} |" for kind, tested in MODELS.items()),
        runs=_runs(),
        features="\n".join(f"| {f.name} | {_flags(f.when)} | {f.tested} |" for f in FEATURES),
        refusals="\n".join(map(_row, REFUSALS)),
        guarded=_groups(GUARDED),
        harmless=_groups(HARMLESS),
        reviewed=REVIEWED,
    )


def _runs() -> str:
    rows = [("", *COLUMNS), *((kind, *map(_cell, cells)) for kind, cells in RUNS.items())]
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join((head, "|---" * len(rows[0]) + "|", *body))


def _cell(run: str) -> str:
    file, _, case = run.partition(" ")
    return run if run in (REFUSED, NOT_RUN) else f"[{case or 'yes'}](../tests/deployments/{file})"


def _flags(conditions: tuple[When, ...]) -> str:
    return ", ".join(f"`{flag_of(when.name)}` {when.qualifier}".strip() for when in conditions)


def _row(refusal: Refusal) -> str:
    flags = _flags(refusal.when) + (f"; with {_flags(refusal.only_with)}" if refusal.only_with else "")
    remedy = re.sub(r"--[\w-]+", r"`\g<0>`", refusal.remedy)
    cause = (
        f"namespaces only: `{refusal.namespaces_test}`" if refusal.cause is Cause.UNCHECKED else refusal.cause
    )
    return f"| {refusal.name} | {flags} | {refusal.why} | {cause} | {remedy} |"


def _groups(groups: dict[str, str]) -> str:
    rows = (f"| `{names.split()[0]}` | {len(names.split())} | {why} |" for why, names in groups.items())
    return "\n".join(("| Example | Arguments | Why they are accepted |", "|---|---|---|", *rows))


if __name__ == "__main__":
    print(as_markdown())
