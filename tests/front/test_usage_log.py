"""The usage log's file, where writing is hard."""

import json
import subprocess
import sys

from kvguard.serving import usage_log
from kvguard.serving.usage_log import UsageLog

WRITER = """
import pathlib, resource, sys
from kvguard.serving.usage_log import UsageLog

path, name, room = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
log = UsageLog(path)
for number in range(3000):
    log.write({"tenant": name, "number": number})
if room > 0:
    while log.error is None:
        pass
    print(path.read_text().endswith("}\\n"), log.waiting + path.read_text().count("\\n"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    log.flush()
"""


def numbers(path, tenant):
    lines = map(json.loads, path.read_text().splitlines())
    return [line["number"] for line in lines if line["tenant"] == tenant]


def test_processes_share_the_file_and_write_everything_before_they_exit(tmp_path):
    path, names = tmp_path / "usage.jsonl", ["one", 'a"\n\u2028{']
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name, "-1"]) for name in names]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert [numbers(path, name) for name in names] == [list(range(3000))] * 2


def test_a_disk_that_fills_inside_a_line_tears_none_and_loses_none(tmp_path):
    path = tmp_path / "usage.jsonl"
    printed = subprocess.check_output([sys.executable, "-c", WRITER, path, "one", "10007"], text=True)
    assert printed.split() == ["True", "3000"]
    assert numbers(path, "one") == list(range(3000))


def test_only_so_many_lines_wait_and_the_rest_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_log, "MAX_WAITING", 3)
    log = UsageLog(tmp_path / "missing" / "usage.jsonl")
    for number in range(5):
        log.write({"tenant": "a", "number": number})
    log.move_to(tmp_path / "usage.jsonl")
    log.flush()
    log._writer.shutdown()
    assert (numbers(tmp_path / "usage.jsonl", "a"), log.lost, log.waiting) == ([0, 1, 2], 2, 0)
