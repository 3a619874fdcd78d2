"""Each property holds under kvguard, and fails on stock SGLang without salts."""

import contextlib

import pytest
from hypothesis import Phase, settings

from kvguard.testing import properties

PROPERTIES = {
    "no_reuse": (properties.check_no_reuse, {}, "tokens, and had sent"),
    "no_signal_fcfs": (properties.check_no_signal, {"schedule_policy": "fcfs"}, "the observer saw"),
    "no_signal_lpm": (properties.check_no_signal, {"schedule_policy": "lpm"}, "the observer saw"),
    "reservations": (properties.check_reservations, {}, "before the flood"),
    "pages": (properties.check_pages, {"faults": False}, "free pages hold bytes|another namespace's KV"),
    "pages_with_faults": (properties.check_pages, {"faults": True}, "pages|unnoticed"),
}


@contextlib.contextmanager
def first_counterexample():
    current = settings.get_current_profile_name()
    settings.register_profile("find", settings.default, phases=[Phase.generate], max_examples=300)
    settings.load_profile("find")
    try:
        yield
    finally:
        settings.load_profile(current)


@pytest.mark.parametrize("name", PROPERTIES)
def test_property_holds_under_kvguard(policy, name):
    check, options, _ = PROPERTIES[name]
    check(policy, **options)


@pytest.mark.parametrize("name", [name for name in PROPERTIES if name != "pages_with_faults"])
def test_property_fails_on_stock_without_salts(policy, name):
    check, options, complaint = PROPERTIES[name]
    with first_counterexample(), pytest.raises(AssertionError, match=complaint):
        check(policy, guarded=False, **options)
