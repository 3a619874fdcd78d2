import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvguard.testing import tiny_model
from kvguard.testing.server import _ENVIRONMENT


def test_as_tenant_imports_without_sglang():
    code = "import sys, kvguard; kvguard.as_tenant; sys.exit(bool({'sglang', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.long
def test_an_engine_serves_the_tenant_of_its_block_and_nobody_else(new_site):
    """An Engine attaches hooks and ends its process's children, so it gets a process of its own."""
    site = new_site()
    site.document["usage_log"] = "usage.jsonl"
    site.save()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= _ENVIRONMENT | {"KVGUARD_POLICY": str(site.path)}
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(site.folder), os.environ.get("PYTHONPATH")])
    )
    script = Path(__file__).with_name("engine_checks.py")
    run = subprocess.run(
        [sys.executable, script, tiny_model()],
        env=environment,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert "all checks passed" in run.stdout, run.stderr[-6000:]
    first, again = site.usage("acme", 2)[:2]
    assert (first["route"], first["prompt_tokens"], first["completion_tokens"]) == ("(engine)", 60, 4)
    assert (first["cached_tokens"], again["cached_tokens"], again["status"]) == (0, 59, 200)
    assert [line["status"] for line in site.usage("paused", 1)] == [403]
