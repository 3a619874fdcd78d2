"""Every TOML block in the README and the docs is a policy, or a part of one, and loads."""

import itertools
import re
import textwrap
from pathlib import Path

import pytest

from kvguard import Policy
from kvguard.policy import key_digest, schema

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    f"{page.name}-{number}": textwrap.dedent(block)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(re.findall(r"```toml\n(.*?)```", page.read_text("utf-8"), re.DOTALL), 1)
}


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_a_documented_policy_loads(example, tmp_path, monkeypatch):
    monkeypatch.setenv("KVGUARD_SECRET", "ab" * 32)
    (tmp_path / "tools.json").write_text('[{"type": "function", "function": {"name": "search"}}]')
    numbers = itertools.count()
    text = re.sub(r'sha256:(?![0-9a-f]{64})[^"]*', lambda _: key_digest(str(next(numbers))), example)
    if not re.search("^version", text, re.MULTILINE):
        text = "version = 1\n" + text
    policy = Policy.from_bytes(text.encode(), tmp_path / "kvguard.toml")
    assert len(policy.keys) == example.count('"sha256:')


def test_the_reference_has_examples_and_names_every_setting():
    reference = (ROOT / "docs" / "policy.md").read_text("utf-8")
    tables = [table for table in vars(schema).values() if isinstance(table, type(schema.Table))]
    settings = {setting for table in tables for setting in table.model_fields}
    assert "policy.md-1" in EXAMPLES
    assert {setting for setting in settings if not re.search(rf"`\[*{setting}\b", reference)} == set()
