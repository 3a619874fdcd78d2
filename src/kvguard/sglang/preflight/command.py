"""Judges a command line of `sglang serve` without starting it. SGLang's own objections are obstacles too."""

import contextlib
import dataclasses
import io
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from kvguard.errors import UnguardedError, type_and_place
from kvguard.policy import Policy
from kvguard.policy.reading import redact
from kvguard.serving.text import shorten
from kvguard.sglang import contract, contract_check, versions
from kvguard.sglang.flags import features
from kvguard.sglang.flags.launch import Launch, printable
from kvguard.sglang.flags.obstacle import Cause, Obstacle, in_the_way
from kvguard.sglang.preflight import gpus, settings
from kvguard.sglang.preflight.report import Report, judge

_NO_MODEL = ("--model-path", "dummy")
"""With this, SGLang skips the part of its resolution that needs a model or a device."""


class _Rejected(Exception):
    """SGLang's parser has rejected the command line. The message may quote any of it."""


def prepare() -> list[Obstacle]:
    """Load SGLang's plugins, which may add flags, and return what is wrong with the SGLang installed."""
    load_plugins()
    try:
        versions.check_version()
        contract_check.verify(contract.GUARD)
    except UnguardedError as error:
        why, _, remedy = str(error).partition(". ")
        return [Obstacle("Untested SGLang", f"SGLang {versions.VERSION}", why, remedy, Cause.UNTESTED)]
    return []


def judge_command(flags: Sequence[str], policy: Policy, gpu: str | None) -> Report:
    """Judge it, with the present environment, as on one of `hardware.GPUS` or else on this machine."""
    with (
        contextlib.nullcontext() if gpu is None else gpus.as_on(gpu),
        mock.patch.dict("os.environ"),  # SGLang's resolution sets variables
        mock.patch.object(sys, "argv", ["sglang", *flags]),  # which tells a flag from a key of --config
    ):
        server_args, parsed, rejected = _parse_what_is_left(flags)
        report = Report([], policy.guard.check_pages)
        if server_args is not None:
            report = _judge_parsed(server_args, parsed, policy)
    return dataclasses.replace(report, obstacles=[*rejected, *report.obstacles])


def _judge_parsed(server_args: Any, flags: Sequence[str], policy: Policy) -> Report:
    try:
        report = judge(server_args, policy)
    except Exception as error:  # SGLang rejects a launch with errors of any type
        return Report([_objection(error), *_without_model(flags, policy)], policy.guard.check_pages)
    try:
        server_args.check_server_args()
    except Exception as error:
        return dataclasses.replace(report, obstacles=[_objection(error), *report.obstacles])
    return report


def _without_model(flags: Sequence[str], policy: Policy) -> list[Obstacle]:
    """Return what the flags alone show, for a launch that SGLang cannot resolve."""
    server_args = _parse([*flags, *_NO_MODEL])
    try:
        launch = Launch(server_args)
    except Exception:  # the objection that is already listed
        return []
    found = [*features.obstacles(server_args), *settings.obstacles(launch, policy)]
    return in_the_way(found, policy.guard.check_pages)


def _parse_what_is_left(flags: Sequence[str]) -> tuple[Any, list[str], list[Obstacle]]:
    """Drop the flags that SGLang's parser rejects, so that they hide no other obstacle."""
    groups = list(_by_option(flags))
    rejected: list[Obstacle] = []
    while True:
        words = list(itertools.chain.from_iterable(groups))
        try:
            return _parse(words), words, rejected
        except _Rejected as error:
            message = str(error)
        blamed = _blamed(groups, message)
        if message.startswith("unrecognized arguments") and not blamed:
            message = "a word belongs to no flag, or --config has an unknown key"
        if not blamed:
            return None, words, [*rejected, _sglangs("this command line", message)]
        for group in blamed:
            rejected.append(_sglangs(printable(_option(group)), _without_values(message, group)))
        groups = [group for group in groups if group not in blamed]


def _parse(flags: Sequence[str]) -> Any:
    with contextlib.redirect_stderr(io.StringIO()) as usage, mock.patch("logging.basicConfig"):
        try:
            return prepare_server_args(list(flags))
        except SystemExit:
            raise _Rejected(usage.getvalue().rpartition(": error: ")[2] or "it starts no server") from None
        except Exception as error:
            raise _Rejected(f"{type(error).__name__}: {error}") from None


def _by_option(flags: Sequence[str]) -> Iterator[list[str]]:
    """Yield each flag together with its values."""
    starts = [index for index, word in enumerate(flags) if index == 0 or word.startswith("--")]
    for start, end in itertools.pairwise([*starts, len(flags)]):
        yield list(flags[start:end])


def _option(group: Sequence[str]) -> str:
    return group[0].partition("=")[0]


def _blamed(groups: list[list[str]], message: str) -> list[list[str]]:
    named = re.findall(r"(?<![\w-])--[\w-]+", message)
    if message.startswith("unrecognized arguments"):
        return [group for group in groups if _option(group) in named]
    # Any other message is about the flag that it names first, by all its names, or by an abbreviation's.
    first = re.search(r"--[\w-]+(/--[\w-]+)*", message)
    names = first[0].split("/") if first else []
    exact = [group for group in groups if _option(group) in names]
    return exact or [group for group in groups if any(name.startswith(_option(group)) for name in names)]


def _without_values(message: str, group: Sequence[str]) -> str:
    """A value could be a key, or a URL with a password."""
    if message.startswith("unrecognized arguments"):
        return "it has no such flag"
    for value in filter(None, [group[0].partition("=")[2], *group[1:]]):
        message = message.replace(repr(value), "<hidden>").replace(f"={value}", "=<hidden>")
    return message


def _objection(error: Exception) -> Obstacle:
    return _sglangs(
        "this launch", f"{type(error).__name__}: {error}" if str(error) else type_and_place(error)
    )


def _sglangs(passed: str, message: str) -> Obstacle:
    line = "".join(c if c.isprintable() else " " for c in shorten(redact(" ".join(message.split())), 400))
    remedy = "Correct it: SGLang would not start without kvguard either"
    return Obstacle(f"Rejected by SGLang {versions.VERSION}", passed, line.rstrip(". "), remedy, Cause.SGLANG)
