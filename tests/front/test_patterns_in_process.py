import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvguard.serving.bounds.patterns import Pattern, PatternError, check_patterns
from kvguard.serving.fairness.allowance import Allowance

ATOMS = [*"abkéſ.\n", r"\w", r"\W", r"\d", r"\s", r"\S", "[^a]", "[a-zà-ÿ]", r"[^\w\n]", "x{,2}", "{e<=1}"]
ANCHORS = ["^", "$", r"\b", r"\B", r"\A", r"\Z", r"(?<=\w)", r"(?<!a)"]
WRAPS = ["(%s)", "(?:%s)*", "(?:%s)+?", "(?:%s){2,3}", "(?i:%s)", "(?s:%s)", "(?m:%s)", "(?=%s)", "(?!%s)"]
PATTERNS = st.recursive(
    st.sampled_from(ATOMS + ANCHORS),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(WRAPS), inner).map(lambda pair: pair[0] % pair[1]),
        st.tuples(inner, st.sampled_from(["", "", "|"]), inner).map("".join),
    ),
    max_leaves=6,
)
TEXTS = st.text("abkxAKSK éÉ٣_\n\x1c中😀", min_size=1, max_size=8)


def search(pattern, text, seconds=20):
    return Pattern(pattern).search(text, time.thread_time() + seconds)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from(["", "(?i)", "(?m)", "(?a)"]), PATTERNS, st.lists(TEXTS, min_size=5, max_size=5))
def test_a_pattern_means_what_it_means_to_python(flags, source, texts):
    pattern = Pattern(flags + source)
    for text in texts:
        assert pattern.search(text, time.thread_time() + 20) == bool(re.search(flags + source, text)), text


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        (r"end$", "the end\n", "the end\n\n"),
        (r"end\Z", "the end", "the end\n"),
        (r"(?=e)end\Z", "the end", "the end\n"),
        (r"\bé\b", "à é à", "àéà"),
        (r"(?<=\w)!", "क!", "कि!"),
        (r"(\w+) \1", "añ añ", "añ an"),
        (r"a*+a|b", "b", "aa"),
        (r"(?>a*)a|b", "b", "aa"),
        (r"x.{2000}", "x" * 2001, "y" + "x" * 2000),
        (r"a{0,4000000000}b", "aab", "aaa"),
        (r"(?m:a$)\nb$", "a\nb", "a\nb\nc"),
    ],
)
def test_syntax_that_engines_read_differently(pattern, matching, other):
    check_patterns([pattern])
    assert re.search(pattern, matching) and not re.search(pattern, other)
    assert search(pattern, matching) and not search(pattern, other)


@pytest.mark.parametrize("pattern", [r"(.*.*)*\x01\x02", r"(\w+\s?)+$", r"(a|aa)+b"])
def test_a_pattern_that_backtracks_gets_its_answer(pattern):
    assert not search(pattern, "a" * 20_000 + "!")


def test_what_re2_lacks_has_a_time_limit():
    with pytest.raises(TimeoutError):
        search(r"((a|aa|.)+)+\1\2[^a]", "a" * 300, seconds=0.05)


@pytest.mark.parametrize(
    "patterns",
    [
        ["("],
        ["(?<=a*)b"],
        ["a{99999999999999999999}"],
        ["\ud800"],
        ["a" * 257],
        ["((a{1000}){1000}){1000}"],
        ["(?:" * 20 + "a" + "+)" * 20],
        ["(?i)" + "[\0-\uffff]" * 20],
        [f"{number:0200}" for number in range(100)],
        ["a" * 200] * 2000,
        [7],
    ],
)
def test_invalid_and_costly_patterns_are_refused(patterns):
    with pytest.raises(PatternError):
        check_patterns(patterns)


def test_small_overruns_add_up_and_only_for_their_tenant():
    allowance = Allowance(burst=1000, share=0.001)
    for _ in range(99):
        allowance.spend("acme", 10)
    assert 4 < allowance.available("acme") < 6
    assert allowance.available("globex") == 500
