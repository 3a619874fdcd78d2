"""Public prefixes: how much of a prompt is public, and how the rest stays private in the same tree path.

A path of SGLang's tree has one salt, so a prompt with a public part is keyed under the public salt. In the
key, but not in the prompt, its first private token is replaced by a keyed hash of the namespace and that
token. Paths in a tree never rejoin, so from there on the prompt shares nothing with other namespaces, in the
tree or in storage.
"""

import bisect
import copy
import functools
import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from kvguard.policy import Keyring

# Above every vocabulary, and below the ids from 3 << 61 up that SGLang keeps for media.
_HIDDEN_BASE = 1 << 62
_HIDDEN_BITS = 61


class PublicPrefixes:
    def __init__(
        self,
        prefixes: Iterable[Sequence[int]],
        page_size: int,
        keyring: Keyring,
        whole_only: bool = False,
        lookahead: int = 0,
    ) -> None:
        """Only whole pages can be shared, so each prefix is cut down to them.

        With `whole_only`, a prompt shares all of a prefix or none of it. That is for hybrid models, which can
        go on only from the window or the state at a prefix's end.

        `lookahead` is 1 with EAGLE, whose draft KV at each position depends on the next token too. That token
        must then be in common as well, although its own KV is not shared.
        """
        self.whole_only, self.lookahead = whole_only, lookahead
        self.namespace = keyring.public_namespace()
        self.page_size = page_size
        self._keyring = keyring
        self._hidden = functools.lru_cache(maxsize=4096)(self._hide)
        self._declare({str(number): tokens for number, tokens in enumerate(prefixes)})

    def with_prefixes(self, named: Mapping[str, Sequence[int]]) -> Self:
        """Return other prefixes for the same server. They have the very same `namespace` object."""
        other = copy.copy(self)
        other._declare(named)
        return other

    def _declare(self, named: Mapping[str, Sequence[int]]) -> None:
        self.named = {name: self._whole_pages(tokens) for name, tokens in named.items()}
        """A prefix that is shorter than a page is empty here, and is not among the `prompts`."""
        self.prompts = sorted({prompt.tobytes(): prompt for prompt in self.named.values() if prompt}.values())
        self._longest = max(map(len, self.prompts), default=0)
        overlap = sum(self._common(a, b) for a, b in itertools.pairwise(self.prompts))
        self.pinned_tokens = sum(len(prompt) - self.lookahead for prompt in self.prompts) - overlap

    def _whole_pages(self, tokens: Sequence[int]) -> "array[int]":
        pages = (len(tokens) - self.lookahead) // self.page_size
        return array("q", tokens[: pages * self.page_size + self.lookahead] if pages > 0 else ())

    def public_len(self, prompt: "array[int]") -> int:
        """Return the longest whole-page beginning that `prompt` has in common with a public prefix."""
        if self.whole_only:  # a prompt's last token is always computed, so the prefix must be shorter
            shorter = (p for p in self.prompts if len(p) < len(prompt))
            return max((len(p) - self.lookahead for p in shorter if prompt[: len(p)] == p), default=0)
        head = prompt[: self._longest]
        # The prefixes are sorted, so the longest match is one of the two around the prompt's own place.
        at = bisect.bisect_left(self.prompts, head)
        if at < len(self.prompts) and self.prompts[at] == head:
            return len(head) - self.lookahead
        return max((self._common(head, near) for near in self.prompts[max(at - 1, 0) : at + 1]), default=0)

    def key_tokens(self, tokens: "array[int]", public_len: int, salt: str) -> "array[int]":
        """Return what stands for `tokens` under the public salt. `tokens` is left as it is."""
        if len(tokens) <= (first := public_len + self.lookahead):
            return tokens
        tokens = tokens[:]
        tokens[first] = self._hidden(salt, tokens[first])
        return tokens

    def _hide(self, salt: str, token: int) -> int:
        digest = self._keyring.mac("private token", salt.encode(), token.to_bytes(8, "big", signed=True))
        return _HIDDEN_BASE | int.from_bytes(digest[:8], "big") >> (64 - _HIDDEN_BITS)

    def _common(self, a: "array[int]", b: "array[int]") -> int:
        low, high = 0, min(len(a), len(b))
        if a[:high] == b[:high]:
            low = high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle)
        return max(low - self.lookahead, 0) // self.page_size * self.page_size
