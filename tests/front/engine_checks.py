"""Run by test_engine.py, with a model's folder as its argument."""

import asyncio
import os
import random
import sys
import time
from pathlib import Path

import pytest
import sglang

import kvguard
from kvguard import as_tenant

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def request():
    return {"input_ids": random.sample(range(100, 40000), 60), "sampling_params": GREEDY}


def hit(output):
    return output["meta_info"]["cached_tokens"] > 50


def check_blocking_calls(engine):
    def ask(*who):
        with as_tenant(*who):
            return hit(engine.generate(**asked))

    asked = request()
    assert [ask("acme"), ask("acme"), ask("globex")] == [False, True, False]
    assert [ask("peruser", user) for user in ("ann", "ann", "bob")] == [False, True, False]
    assert "custom_params" not in GREEDY
    with as_tenant("acme"):
        assert len(engine.score(query="one", items=[" two"], label_token_ids=[9, 10]).scores) == 1


def check_refusals(engine):
    with pytest.raises(kvguard.IdentityError, match="as_tenant"):
        engine.generate(**request())
    with pytest.raises(kvguard.IdentityError, match="as_tenant"):
        engine.open_session(100)
    for who in ("nobody", "paused", "peruser"):
        with as_tenant(who), pytest.raises(kvguard.IdentityError):
            engine.generate(**request())


def check_a_stream_keeps_its_tenant(engine):
    asked = request()
    with as_tenant("acme"):
        stream = engine.generate(**asked, stream=True, rid="job-1")
    with as_tenant("globex"):
        assert list(stream)[-1]["meta_info"]["id"] == "job-1"
        assert not hit(engine.generate(**asked))
    with as_tenant("acme"):
        assert hit(engine.generate(**asked))


def check_concurrent_tasks(engine):
    async def ask(who, asked):
        with as_tenant(who):
            await asyncio.sleep(0)
            first = await engine.async_generate(**asked)
            stream = await engine.async_generate(**asked, stream=True)
        return hit(first), hit([output async for output in stream][-1])

    async def both(first, second):
        return await asyncio.gather(ask("acme", first), ask("globex", second))

    one, other = request(), request()
    for order in ((one, other), (other, one)):
        assert engine.loop.run_until_complete(both(*order)) == [(False, True)] * 2


def check_sessions(engine):
    with as_tenant("acme"):
        session = engine.open_session(1000)
        engine.generate(**request(), session_params={"id": session})
    with as_tenant("globex"), pytest.raises(ValueError, match=f"{session} does not exist"):
        engine.generate(**request(), session_params={"id": session})


def check_a_change_is_seen_after_standing_still(engine):
    path = Path(os.environ["KVGUARD_POLICY"])
    path.write_text(path.read_text().replace("[tenants.globex]", "[tenants.globex]\nsuspended = true"))
    time.sleep(2)
    with as_tenant("globex"), pytest.raises(kvguard.IdentityError):
        engine.generate(**request())


if __name__ == "__main__":
    options = {"device": "cpu", "dtype": "float32", "max_total_tokens": 8192, "sleep_on_idle": True}
    with sglang.Engine(model_path=sys.argv[1], radix_cache_backend="kvguard", **options) as engine:
        check_blocking_calls(engine)
        check_refusals(engine)
        check_a_stream_keeps_its_tenant(engine)
        check_concurrent_tasks(engine)
        check_sessions(engine)
        check_a_change_is_seen_after_standing_still(engine)
        print("all checks passed", flush=True)
