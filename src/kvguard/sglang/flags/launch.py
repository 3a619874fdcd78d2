"""One launch of SGLang: the values that it resolved, and the words in which the user asked for them."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups.arg_utils import with_fallback
from sglang.srt.arg_groups.overrides import resolution_result
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context

from kvguard.serving.text import shorten
from kvguard.sglang.flags.choices import CHOICES
from kvguard.sglang.flags.conditions import flag_of

_SHOWN = frozenset(
    """
    attn_cp_size attn_dp_size dcp_size dp_size dwdp_size pp_size grpc_port SGLANG_GRPC_PORT dllm_algorithm
    sidecar disaggregation_decode_host_receive_threshold optimistic_prefill_attempts elastic_ep_backend
    max_total_tokens radix_cache_backend SGLANG_LOG_REQUEST_HEADERS SGLANG_RAGGED_VERIFY_MODE
    speculative_num_steps
    """.split()  # noqa: SIM905
).union(CHOICES)
"""Only these values and switches are quoted. Any other could be a key, or a URL with a password."""

_DERIVED_FROM = {
    "admin_api_key": ("SGLANG_ADMIN_API_KEY",),
    "attn_cp_size": ("enable_prefill_cp",),
    "attn_dp_size": ("enable_dp_attention", "dwdp_size", "enable_prefill_cp"),
    "disaggregation_decode_retraction_backup": ("disaggregation_decode_host_receive_threshold",),
    "enable_page_major_kv_layout": ("enable_unified_memory",),
    "grpc_port": ("SGLANG_GRPC_PORT",),
    "optimistic_prefill_attempts": ("disaggregation_decode_allocation_policy",),
    "smg_grpc_mode": ("grpc_mode",),
}
"""What makes SGLang set a refused argument that the user left alone."""


class Launch:
    """A name is a field of `ServerArgs`, or in capitals one of SGLang's environment variables."""

    def __init__(self, server_args: Any) -> None:
        # Fields keep the user's input. SGLang records its own decisions beside them, when it resolves.
        server_args.resolve_once()
        self._server_args = server_args
        self._defaults = type(server_args)(model_path=server_args.model_path)
        self._overrides = _overrides_since_publishing(server_args)
        self.fields: tuple[str, ...] = server_args.__struct_fields__

    def value(self, name: str) -> Any:
        """Return the value in force, or None where this SGLang has no such name."""
        if name.isupper():
            return getattr(envs, name).get() if hasattr(envs, name) else None
        if name in self._overrides:
            return self._overrides[name]
        return resolution_result(self._server_args, name)

    def is_given(self, name: str) -> bool:
        if name.isupper():
            return hasattr(envs, name) and bool(os.environ.get(name))
        return bool(getattr(self._server_args, name, None) != getattr(self._defaults, name, None))

    def is_set(self, field: str) -> bool:
        """Whether the user or SGLang moved it off its default. Resolving None to False does not."""
        default = with_fallback(type(self._server_args), field, getattr(self._defaults, field))
        value = self.value(field)
        return self.is_given(field) or (value != default and not (default is None and value is False))

    def causes(self, name: str) -> list[str]:
        """Return what the user gave to bring this value about. That is nothing if SGLang chose it."""
        if self.is_given(name):
            return [name]
        return [cause for cause in _DERIVED_FROM.get(name, ()) if self.is_given(cause)]

    def describe(self, names: list[str]) -> str:
        """Say how these names got their values, without naming a flag that the user did not give."""
        return " and ".join(self._describe(names))

    def _describe(self, names: list[str]) -> Iterator[str]:
        for name in names:
            causes, value = self.causes(name), self.value(name)
            resolved = f"{name}={_quote(name, value)}"
            if not causes:
                yield f"{resolved}, which SGLang chose for this model, hardware or set of flags"
            elif causes != [name]:
                if unnamed := [self._as_given(cause) for cause in causes if cause not in names]:
                    yield f"{' and '.join(unnamed)}, from which SGLang derives {resolved}"
            elif name.isupper() or _quote(name, getattr(self._server_args, name)) == _quote(name, value):
                yield self._as_given(name)
            else:
                yield f"{self._as_given(name)}, which SGLang resolves to {_quote(name, value)}"

    def _as_given(self, name: str) -> str:
        if name.isupper():
            is_shown = name in _SHOWN or isinstance(self.value(name), bool)
            return f"{name}={printable(os.environ[name]) if is_shown else '<hidden>'}"
        value = getattr(self._server_args, name)
        option = self._option(name)
        if option is None:
            return f"{name}={_quote(name, value)}"  # a keyword of `Engine` or `ServerArgs`
        # SGLang turns the keys of a configuration file into flags, before it records the command.
        typed = {word.partition("=")[0] for word in sys.argv}
        if "--config" in typed and option not in typed:
            return f"{option.removeprefix('--')}: {_quote(name, value)} in the --config file"
        return option if isinstance(value, bool) else f"{option} {_quote(name, value)}"

    def _option(self, field: str) -> str | None:
        """Return the flag, alias or abbreviation that set a field last."""
        if not is_from_command_line(self._server_args):
            return None
        command = self._server_args.launch_command
        fields = _fields_by_option(self._server_args.add_cli_args)
        for word in reversed([word.partition("=")[0] for word in command.split()]):
            matches = [word] if word in fields else [option for option in fields if option.startswith(word)]
            if word.startswith("--") and {fields[option] for option in matches} == {field}:
                return str(word)
        return flag_of(field)


def is_from_command_line(server_args: Any) -> bool:
    command = server_args.launch_command
    return command is not None and not command.startswith("Engine(")


def _overrides_since_publishing(server_args: Any) -> dict[str, Any]:
    """Once a process has published its arguments, SGLang records further changes in its context."""
    try:
        published = get_context().server_args
    except ValueError:
        return {}
    log = get_context().overrides_log() if published is server_args else []
    return {name: value for _, fields in log for name, value in fields.items()}


@functools.cache
def _fields_by_option(add_options: Callable[[argparse.ArgumentParser], None]) -> dict[str, str]:
    parser = argparse.ArgumentParser()
    add_options(parser)
    return {option: action.dest for action in parser._actions for option in action.option_strings}


def _quote(name: str, value: object) -> str:
    return printable(str(value)) if name in _SHOWN or isinstance(value, bool) else "<hidden>"


def printable(text: str) -> str:
    """Return the user's text as a short word, or else quoted and escaped."""
    text = shorten(text, 80)
    return text if text and text.isascii() and text.isprintable() and " " not in text else ascii(text)
