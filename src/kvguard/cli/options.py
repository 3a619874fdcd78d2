"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from kvguard.policy.files import DEFAULT_NAME

POLICY_VARIABLE = "KVGUARD_POLICY"
DEFAULT_POLICY = Path(DEFAULT_NAME)

PolicyPath = Annotated[Path, typer.Option("--policy", envvar=POLICY_VARIABLE, help="The policy file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
