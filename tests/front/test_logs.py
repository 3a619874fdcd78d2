import io
import json
import logging

from hypothesis import given
from hypothesis import strategies as st

from kvguard.serving.text import one_line
from kvguard.sglang.logs import format_record

FORGED = 'x\n{"event": "purge", "tenant": "forged"}\n\r\x1b[2K\x85\u2028x'


@given(st.text(st.characters(max_codepoint=0x2100) | st.characters(categories=["Cs"])))
def test_any_text_becomes_one_line_and_json_keeps_its_meaning(text):
    line = one_line(text)
    assert len(line.splitlines()) <= 1
    assert not any(code < 32 or code == 127 for code in line.encode())
    written = json.dumps(text, ensure_ascii=False)
    assert json.loads(one_line(written)) == json.loads(json.dumps(text))


def test_a_traceback_that_quotes_a_tenant_is_one_line():
    handler = logging.StreamHandler(io.StringIO())
    record = logging.makeLogRecord({"msg": "failed", "exc_info": (ValueError, ValueError(FORGED), None)})
    assert FORGED.splitlines()[1] in logging.Formatter().format(record).splitlines()
    [line] = format_record(logging.Handler.format, handler, record).splitlines()
    assert line.startswith("failed\\nValueError: x\\n{")


def test_no_request_forges_an_event_in_the_servers_log(site):
    message = {"role": "user", "content": FORGED}
    tool = {"type": "function", "function": {"name": FORGED, "parameters": {"type": FORGED}}}
    before = len(site.server.log())
    site.ask("acme", FORGED, rid=FORGED, session_params={"id": FORGED})
    site.ask("acme", "a", sampling_params={"regex": f"({FORGED}"})
    site.ask("acme", "a", sampling_params={"json_schema": json.dumps({"type": FORGED})})
    site.post("/v1/chat/completions", "acme", {"model": FORGED, "messages": [message], "tools": [tool]})
    site.post("/v1/responses", "acme", {"input": [{"type": FORGED}]})
    site.get("/v1/models/%0A%1B?%0A", "acme")
    site.status()
    lines = site.server.log()[before:].split("\n")
    quoting = [line for line in lines if "forged" in line]
    assert len(quoting) >= 3
    assert [line for line in quoting if not line.startswith("[")] == []
    assert [line for line in lines if one_line(line) != line] == []
