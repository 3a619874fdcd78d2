"""What the operator and the client are told about a failed page check."""

from collections import Counter
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_ABORT

from kvguard.events import EventLog
from kvguard.policy import Keyring
from kvguard.sglang.names import VIOLATION
from kvguard_kernels.tags import Kind

KINDS = (
    *(kind.name.lower() for kind in Kind),
    "stale_entry",
    "lost_pages",
    "foreign_transfer",
    "damaged_transfer",
)


class Incidents:
    def __init__(self, keyring: Keyring, events: EventLog, rank: int, boot: int) -> None:
        """`boot` is random, and the same on every rank."""
        self.counts: Counter[str] = Counter(dict.fromkeys(KINDS, 0))
        self._keyring = keyring
        self._events = events
        self._rank = rank
        self._boot = boot

    def open(self, kind: str) -> str:
        """Count an incident and return its id, which every rank derives alike."""
        self.counts[kind] += 1
        return self._keyring.mac("incident", f"{self._boot}/{self.counts.total()}".encode())[:8].hex()

    def log(
        self,
        incident: str,
        kind: str,
        tenant: str | None = None,
        page_owner: str | None = None,
        page: int | None = None,
        position: int | None = None,
    ) -> None:
        fields = {"tenant": tenant, "page_owner": page_owner, "page": page, "position": position}
        self._events.write("incident", id=incident, kind=kind, **fields, rank=self._rank)


def finish_reason(incident: str) -> Any:
    """The client learns the id and nothing else. With a plain int, OpenAI streams would end silently."""
    return FINISH_ABORT(f"{VIOLATION}: incident {incident}", HTTPStatus.INTERNAL_SERVER_ERROR, VIOLATION)


def withhold_output(req: Any, decoding: bool) -> None:
    """End a request with the step whose result SGLang is about to process, and send nothing of that step."""
    req.discard_output_reason = finish_reason(req.kvguard.incident)
    # These are sent whole, or gathered through the row. For the sampling mask, see `outputs.masks`.
    req.return_hidden_states = req.return_routed_experts = req.return_indexer_topk = False
    if decoding:
        # Decode ignores the discard and appends its token, but sends only up to `finished_len`.
        req.to_finish = req.discard_output_reason
        req.finished_len = len(req.output_ids)
        req.require_reasoning = False  # or the usage count would tell something of that token
