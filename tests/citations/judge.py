"""Check the threat model's tables against what the tests ran, and list every citation that is false.

    python tests/citations/judge.py RECORDS [--partial]

In each row, every test must run one of the row's functions, and every function must be run by one of the
row's tests. A class is run when one of its methods is. Every test that the page cites must have run, except
in a row that says "has not run".
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

THREAT_MODEL = Path(__file__).resolve().parents[2] / "threat_model/README.md"
NOT_RUN = "has not run"


def read(records):
    """Return the functions and classes that each test ran, in any of its cases."""
    ran = defaultdict(set)
    for record in Path(records).glob("*.json"):
        for test, functions in json.loads(record.read_text()).items():
            ran[test] |= {*functions, *(re.sub(r"(::.*)\.\w+$", r"\1", name) for name in functions)}
    return dict(ran)


def citations(text):
    """Yield each line's number, text, functions and tests. Only a table's first cell pairs functions."""
    for number, line in enumerate(text.splitlines(), 1):
        cited = re.findall(r"`(\S+\.py::\S+)`", line)
        tests = [name for name in cited if re.search(r"::(\w+\.)?test_", name)]
        first_cell = line.split("|")[1] if line.startswith("|") else ""
        if tests:
            yield number, line, [name for name in cited if f"`{name}`" in first_cell], tests


def complaints(text, ran, partial=False):
    for number, line, functions, tests in citations(text):
        missing = [test for test in tests if test not in ran]
        if not (partial or NOT_RUN in line):
            yield from (f"line {number}: {test} never ran" for test in missing)
        for test in tests:
            if functions and test in ran and not ran[test].intersection(functions):
                yield f"line {number}: {test} does not run {' or '.join(functions)}"
        for function in [] if missing else functions:
            if not any(function in ran[test] for test in tests):
                yield f"line {number}: no test of the row runs {function}{_others(function, ran)}"


def _others(function, ran):
    """Name the narrowest tests that do run it."""
    tests = sorted((test for test in ran if function in ran[test]), key=lambda test: len(ran[test]))
    return "".join(f"\n    it is run by {test}" for test in tests[:8])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("records", help="the folder that CITATIONS_RECORDS named while pytest ran")
    parser.add_argument("--partial", action="store_true", help="pass over the tests that did not run")
    options = parser.parse_args()
    text, ran = THREAT_MODEL.read_text(), read(options.records)
    if found := list(complaints(text, ran, options.partial)):
        sys.exit("False citations in threat_model/README.md:\n" + "\n".join(found))
    rows = [set(tests) <= set(ran) for _, _, functions, tests in citations(text) if functions]
    print(f"The tests of {sum(rows)} of the threat model's {len(rows)} rows ran, and each ran what it cites.")


if __name__ == "__main__":
    main()
