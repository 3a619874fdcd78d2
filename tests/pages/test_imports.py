import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "absent"),
    [("kvguard", "torch pydantic cryptography sglang"), ("kvguard.pages", "pydantic cryptography sglang")],
)
def test_an_import_loads_no_more_than_it_needs(module, absent):
    code = f"import sys, {module}; print(*[name for name in {absent.split()} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
