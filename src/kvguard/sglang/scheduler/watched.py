"""Requests with a stop pattern or a grammar, whose check for an end kvguard has hooks around.

SGLang makes that check for every request at every step. On its own class, hooks that did nothing would cost
about 6% of a step. So they are attached to a subclass, which a request joins only if it needs them.
"""

from typing import Any

from sglang.srt.managers.schedule_batch import Req

from kvguard.sglang.hooks import Hook

WATCHED = f"{__name__}.WatchedReq"


class WatchedReq(Req):
    def update_finish_state(self, *args: Any, **kwargs: Any) -> Any:
        return super().update_finish_state(*args, **kwargs)

    def _check_str_based_finish(self, *args: Any, **kwargs: Any) -> Any:
        return super()._check_str_based_finish(*args, **kwargs)


def asks_for_grammar(params: Any) -> bool:
    return any(
        text is not None for text in (params.json_schema, params.regex, params.ebnf, params.structural_tag)
    )


def _add_request_to_queue(original: Hook, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    if (
        req.sampling_params.stop_regex_strs
        or req.grammar is not None
        or asks_for_grammar(req.sampling_params)
    ):
        req.__class__ = WatchedReq
    original(scheduler, req, *args, **kwargs)


HOOKS: dict[str, Hook] = {
    "sglang.srt.managers.scheduler.Scheduler._add_request_to_queue": _add_request_to_queue
}
