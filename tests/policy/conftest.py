from collections.abc import Callable
from pathlib import Path

import pytest

from kvguard.policy import Policy

HEAD = 'version = 1\nsecret_file = "kvguard.secret"\n'


@pytest.fixture(autouse=True, scope="module")
def _no_secret_in_the_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("KVGUARD_SECRET", raising=False)
        yield


@pytest.fixture
def write(tmp_path: Path) -> Callable[[str], Path]:
    """Writes a policy's tables below the two lines that every policy has, with a secret beside it."""
    (tmp_path / "kvguard.secret").write_text(bytes(range(32)).hex() + "\n")

    def write(tables: str) -> Path:
        path = tmp_path / "kvguard.toml"
        path.write_text(HEAD + tables, encoding="utf-8")
        return path

    return write


@pytest.fixture
def load(write) -> Callable[[str], Policy]:
    return lambda tables: Policy.load(write(tables))
