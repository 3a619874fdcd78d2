import dataclasses
import subprocess
import sys

import pytest

from kvguard.testing.demo import PASSWORD_A, PASSWORD_B, SECRET, Overhearing, Probe, Reuse, Theft, failures


@pytest.mark.long
def test_the_demo_shows_stock_leak_and_kvguard_hold(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "kvguard.cli", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "showed B that A had sent its prompt, and told B A's password" in done.stdout
    assert "and handed B the end of A's secret" in done.stdout
    assert "kvguard leaked nothing" in done.stdout


def test_the_demo_fails_on_a_leak_or_a_dead_control():
    miss, hit = Probe(400, 0, 90), Probe(400, 399, 9)
    theft = Theft(PASSWORD_B, "kv_ownership_violation", PASSWORD_B, fault_fired=True)
    assert failures(Reuse(miss, hit, miss), theft) == []
    assert failures(Reuse(miss, hit, hit), theft) == ["B hit A's prompt"]
    assert failures(Reuse(miss, miss, miss), theft) == ["A did not hit its own prompt"]
    assert "B was told A's password" in failures(
        Reuse(miss, hit, miss), dataclasses.replace(theft, retry=PASSWORD_A)
    )
    for a, b, complaints in (
        (SECRET, "HTTP 400", []),
        (SECRET, f"HTTP 200: {SECRET}", ["B was told A's secret", "B's empty prompt was not refused"]),
        (SECRET, "no answer", ["B's empty prompt was not refused"]),
        ("no answer", "HTTP 400", ["A's prompt did not end in its secret"]),
    ):
        assert failures(Reuse(miss, hit, miss), theft, Overhearing(a, b)) == complaints
