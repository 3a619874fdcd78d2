"""kvguard's Prometheus metrics, built at each scrape from the usage counts and the schedulers' replies."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kvguard.policy import Policy
from kvguard.serving.engine import Replies
from kvguard.serving.refusals import STATUSES
from kvguard.serving.usage import UNLISTED, Counts

RETIRED = "(retired)"


@dataclass(frozen=True)
class Readings:
    policy: Policy
    counts: Counts
    replicas: Replies
    """The schedulers' last replies."""
    active: bool
    """Whether those replies are fresh."""
    reload_error: str | None
    tightened: bool = False
    """Whether the file on disk was refused, yet what it tightens is in force."""
    key_error: str | None = None
    """Why the keys that sign tokens could not be read the last time."""

    def counted(self, name: str) -> dict[str, int]:
        return {label: count for (what, label), count in self.counts.items() if what == name}

    def summed(self, name: str) -> int:
        return sum(replica[name] for replica in self.replicas)

    def merged(self, name: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for replica in self.replicas:
            total.update(replica[name])
        return total


def render(readings: Readings) -> bytes:
    # Imported late: prometheus_client reads SGLang's multi-process setting once, on its first import.
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector

    class Families(Collector):
        def collect(self) -> Iterator[Metric]:
            for name, text, label, values in _series(readings):
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"kvguard_{name}", text, labels=[label] if label else [])
                for value, number in values.items():
                    family.add_metric([value] if label else [], number)
                yield family

    registry = CollectorRegistry(auto_describe=False)
    registry.register(Families())
    return generate_latest(registry)


def _series(readings: Readings) -> Iterator[tuple[str, str, str, Mapping[str, float]]]:
    counted, summed, counts, policy = readings.counted, readings.summed, readings.counts, readings.policy
    for name, text, value in (
        ("guard_active", "1 if every scheduler has just answered as guarded", readings.active),
        (
            "policy_failing",
            "1 while the policy file on disk is not in force",
            readings.reload_error is not None,
        ),
        ("policy_reloads_total", "Changed policies put in force", readings.counts["reloads", ""]),
        ("policy_reload_failures_total", "Changed policies refused", readings.counts["reload_failures", ""]),
        ("violations_only_logged", '1 with on_violation = "log"', policy.guard.on_violation == "log"),
        ("anonymous_allowed", "1 while anonymous_tenant is set", policy.anonymous_tenant is not None),
        ("jwt_keys_failing", "1 while the keys for [jwt] cannot be read", readings.key_error is not None),
        ("usage_lines_waiting", "Lines that the usage log has failed to take", counts["usage_waiting", ""]),
        ("usage_lines_lost_total", "Lines dropped because too many waited", counts["usage_lost", ""]),
    ):
        yield name, text, "", {"": value}
    yield "requests_total", "Sequences admitted", "tenant", counted("requests")
    yield "running_requests", "Sequences running or queued", "tenant", counted("running")
    yield "prompt_tokens_total", "Prompt tokens of finished requests", "tenant", counted("prompt_tokens")
    yield "cached_tokens_total", "Prompt tokens that hit the cache", "tenant", counted("cached_tokens")
    # Every reason starts at zero, since Prometheus sees no increase in a series that first appears at 1.
    yield (
        "refusals_total",
        "Requests refused or ended",
        "reason",
        dict.fromkeys(STATUSES, 0) | counted("refusals"),
    )
    if not readings.replicas:
        return
    violations = readings.merged("violations")
    checking = all(replica["check_pages"] for replica in readings.replicas)
    yield "violations_total", "Failed page checks", "kind", violations
    yield "cache_tokens", "Tokens in the cache, by tenant or group", "share", _by_owner(readings)
    for name, text, number in (
        ("page_checks_enabled", "1 unless the policy turns page checks off", checking),
        ("pages_checked_total", "Pages that the gate has checked", summed("pages_checked")),
        ("reservations_broken_total", "Evictions from within a reservation", summed("reservations_broken")),
        ("storage_rejects_total", "Stored pages that failed authentication", summed("storage_rejects")),
        ("pool_tokens", "Size of the KV pool", summed("pool_tokens")),
        ("free_tokens", "Free part of the KV pool", summed("free_tokens")),
        ("public_tokens", "Tokens pinned for public prefixes", summed("public_tokens")),
    ):
        yield name, text, "", {"": number}


def _by_owner(readings: Readings) -> Counter[str]:
    policy = readings.policy
    groups = {share: name for name, share in policy.groups.items()}
    tokens: Counter[str] = Counter()
    for share, count in readings.merged("cached_tokens").items():
        if share.startswith("unlisted/") and share not in policy.shares:
            tokens[UNLISTED] += count
        else:
            tokens[groups.get(share) or next(iter(policy.members(share)), RETIRED)] += count
    return tokens
