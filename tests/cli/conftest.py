import json
import os
import sys
from typing import NamedTuple

import pytest

from kvguard.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def kvguard(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    for name in [name for name in os.environ if name.startswith("KVGUARD_")]:
        monkeypatch.delenv(name)

    def run(*arguments: str) -> Result:
        monkeypatch.setattr(sys, "argv", ["kvguard", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def keys(kvguard):
    """What `kvguard init` printed for the tenants acme and globex."""
    return kvguard("init", "--tenant", "acme", "--tenant", "globex", "--json").json()
