"""The `kvguard` command. Nothing that it imports at the top loads torch or SGLang."""

import io
import os
import sys
from typing import Annotated

import typer

import kvguard
from kvguard.cli import key, tenant
from kvguard.cli.audit import audit
from kvguard.cli.check import CheckCommand, check
from kvguard.cli.demo import demo
from kvguard.cli.edge import edge
from kvguard.cli.init import init
from kvguard.cli.purge import purge
from kvguard.cli.register import register
from kvguard.cli.serve import serve
from kvguard.cli.status import status
from kvguard.errors import KvguardError
from kvguard.policy.reading import redact

_WRONG_CALL = 2
_INTERNAL_ERROR = 70  # not Python's 1, which `kvguard audit` uses for a leak

# Typer's own tracebacks can print local variables, and ours hold keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(init)
app.command(cls=CheckCommand)(check)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve)
app.command()(edge)
app.command()(register)
app.add_typer(tenant.app, name="tenant")
app.add_typer(key.app, name="key")
app.command()(status)
app.command()(purge)
app.command()(audit)
app.command()(demo)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvguard {kvguard.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Makes one unmodified SGLang server safe to share between tenants."""


def main() -> None:
    # If the terminal cannot encode a name, the new key beside it must still be printed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kvguard")
    except KvguardError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_WRONG_CALL)
    except Exception as error:
        if os.environ.get("KVGUARD_DEBUG"):
            raise
        print(f"error: {type(error).__name__}: {redact(str(error))}", file=sys.stderr)
        print("Set KVGUARD_DEBUG=1 for a traceback.", file=sys.stderr)
        sys.exit(_INTERNAL_ERROR)
