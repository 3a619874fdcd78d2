import subprocess
import sys

import pytest


@pytest.mark.long
@pytest.mark.matrix
def test_the_demo_shows_the_routing_leak_on_a_stock_router_and_none_behind_the_edge(tmp_path):
    command = [sys.executable, "-m", "kvguard.cli", "demo", "--fleet"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The stock set-up told B which prompts A had sent." in done.stdout
    assert "Behind the edge, routing told B nothing." in done.stdout
