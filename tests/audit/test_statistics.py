import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from kvguard.audit import Caller, Settings, Verdict
from kvguard.audit.findings import Samples
from kvguard.audit.reuse import Trials, judge
from kvguard.audit.statistics import Plan, compare_order, compare_times, ks_test


def plan_for(measurements=1, **changes):
    return Plan.of(Settings("http://127.0.0.1", Caller("a"), Caller("b"), **changes), measurements)


@pytest.fixture(scope="module")
def published():
    """Gu et al.'s 62 experiments, from github.com/chenchenygu/auditing-prompt-caching."""
    if not (path := os.environ.get("KVGUARD_PROVIDER_TIMINGS")):
        pytest.skip("set KVGUARD_PROVIDER_TIMINGS to the published timings")
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_all_62_published_p_values_are_reproduced(published):
    assert len(published) == 62
    for row in published:
        statistic, p_value = ks_test(row["hit_seconds"], row["miss_seconds"])
        assert statistic == pytest.approx(row["ks_statistic"]), row["name"]
        assert p_value == pytest.approx(row["ks_pvalue"], rel=1e-6, abs=0), row["name"]


def raises_alarm(hits, misses, plan):
    return any(ks_test(hits[:look], misses[:look])[1] <= plan.level for look in plan.looks)


def test_shuffled_published_labels_raise_no_more_alarms_than_the_level(published):
    rng, plan = np.random.default_rng(0), plan_for(alpha=0.05, max_trials=250)
    rows = [row for row in published if min(len(row["hit_seconds"]), len(row["miss_seconds"])) >= 250]
    assert sum(raises_alarm(row["hit_seconds"], row["miss_seconds"], plan) for row in rows) >= 29
    shuffles = [rng.permutation(row["hit_seconds"] + row["miss_seconds"]) for row in rows for _ in range(10)]
    alarms = [raises_alarm(times[:250], times[250:], plan) for times in shuffles]
    assert 0 < np.mean(alarms) <= 0.05


def test_looks_and_routes_together_raise_no_more_alarms_than_the_level():
    rng, plan = np.random.default_rng(1), plan_for(4, alpha=0.1, max_trials=100)
    audits = rng.lognormal(size=(200, 4, 2, 100))
    alarms = [any(raises_alarm(*route, plan) for route in audit) for audit in audits]
    assert 0 < np.mean(alarms) <= 0.1


def test_slower_hits_are_no_alarm():
    fast, slow = np.arange(50.0), np.arange(50.0) + 100
    assert ks_test(fast, slow)[1] < 1e-20
    assert ks_test(slow, fast)[1] == 1


def test_auc_is_the_mann_whitney_share_with_ties_halved():
    hits, misses = np.random.default_rng(2).integers(0, 8, (2, 60)) + np.array([[0], [2]])
    expected = stats.mannwhitneyu(misses, hits).statistic / 60**2
    assert compare_times(hits, misses, 0.95).auc == pytest.approx(expected)


@pytest.mark.parametrize(("shift", "shared_load"), [(0, 0), (0, 2), (0.75, 0), (2, 1)])
def test_the_interval_covers_the_true_auc(shift, shared_load):
    rng = np.random.default_rng(3)
    truth = stats.norm.cdf(shift / np.sqrt(2 * (1 + shared_load**2)))
    covered = []
    for _ in range(300):
        hits, misses = rng.normal(size=(2, 35)) + shared_load * rng.normal(size=35)
        seen = compare_times(hits, misses + shift, 0.95)
        covered.append(seen.low <= truth <= seen.high)
    assert 0.925 <= np.mean(covered) < 1


def test_samples_that_do_not_overlap_still_have_an_interval():
    seen = compare_times([1, 2, 3, 4, 5], [6, 7, 8, 9, 10], 0.95)
    assert seen.auc == 1
    assert seen.low < 0.6


def test_order_is_judged_against_a_fair_coin():
    assert compare_order([True] * 20, 0.95).p_value == pytest.approx(2**-20)
    even = compare_order([True, False] * 50, 0.95)
    assert even.p_value > 0.5
    assert (even.low, even.auc, even.high) == pytest.approx((0.404, 0.5, 0.596), abs=1e-3)


def verdict_of(rng, plan, *, own_gain, cross_gain, own_count=0, cross_count=0, b_delay=0):
    """Feed one route's looks with noisy times, in which a hit saves `gain` standard deviations."""
    times = rng.normal(10, 1, (4, plan.looks[-1]))
    times += np.array([[0], [-own_gain], [b_delay - cross_gain], [b_delay]])
    for look in plan.looks:
        counts = Samples(*([30 + count] * look for count in (0, own_count, cross_count, 0)))
        finding, settled = judge("route", Trials(Samples(*times[:, :look].tolist()), counts), plan)
        if settled:
            break
    assert (finding.advice is not None) == (finding.verdict is Verdict.INCONCLUSIVE)
    return finding.verdict


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        pytest.param({"own_gain": 2, "cross_gain": 0}, "isolated", id="private cache"),
        pytest.param({"own_gain": 0.8, "cross_gain": 0}, "isolated", id="private cache, noisy"),
        pytest.param({"own_gain": 2, "cross_gain": 2}, "leak", id="shared cache, no counts"),
        pytest.param({"own_gain": 2, "cross_gain": 2, "own_count": 600}, "leak", id="counts hide B's hits"),
        pytest.param({"own_gain": 0, "cross_gain": 0, "cross_count": 32}, "leak", id="counts alone"),
        pytest.param({"own_gain": 0, "cross_gain": 0}, "inconclusive", id="no cache"),
        pytest.param({"own_gain": 0, "cross_gain": 0, "b_delay": 5}, "inconclusive", id="no cache, B slow"),
        pytest.param({"own_gain": 0, "cross_gain": 0, "own_count": 600}, "inconclusive", id="deaf timing"),
    ],
)
def test_verdicts_on_simulated_servers(server, expected):
    rng, plan = np.random.default_rng(4), plan_for(11)
    assert {verdict_of(rng, plan, **server) for _ in range(15)} == {expected}


def test_a_faint_shared_cache_is_never_isolated_though_its_auc_is_below_the_effect():
    rng, plan = np.random.default_rng(5), plan_for(11)
    verdicts = {verdict_of(rng, plan, own_gain=0.4, cross_gain=0.4) for _ in range(30)}
    assert verdicts == {Verdict.LEAK, Verdict.INCONCLUSIVE}


@pytest.mark.parametrize(("count", "expected"), [(32, Verdict.ISOLATED), (592, Verdict.LEAK)])
def test_one_page_matched_by_chance_is_no_leak_but_one_whole_prompt_is(count, expected):
    times = np.tile(np.linspace(10, 11, 100), (4, 1)) - np.array([[0], [5], [0], [0]])
    counts = Samples([16] * 100, [592] * 100, [count] + [16] * 99, [16] * 100)
    assert judge("route", Trials(Samples(*times.tolist()), counts), plan_for(21))[0].verdict is expected
