"""How long a prompt may be, judged without tokenizing more of it than the model could take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

MAX_SEQUENCES = 4096
"""In one request: its prompts times `n`."""
MAX_EXPANDED_CHARACTERS = 2**27
"""A request's prompts once each batch item and sample has its own copy. A token id counts as 4."""
MAX_CHARACTERS_PER_TOKEN = 64
MIN_COUNTED_TOKENS = 2**18
MIN_COUNTED_CHARACTERS = 2**21

_USUAL_CHARACTERS_PER_TOKEN = 4
_PIECE = 16384
_TOKENS_PER_CUT = 16
"""Taken off each piece's count. Cutting a text in the middle of a word adds far fewer tokens."""
_MIN_PROMPT_PARTS = 2**15
_PROMPT_FIELDS = (
    *("text", "input_ids", "prompt", "suffix", "messages", "system", "instructions", "tools"),
    *("input", "query", "instruct", "state"),
)
_NOT_TEXT = frozenset(
    """
    image images image_url image_data video video_url video_data audio audio_url audio_data input_audio
    url data file_data encrypted_content signature
    """.split()  # noqa: SIM905
)


class PromptError(ValueError):
    """The message states the limit."""


@dataclass(frozen=True, slots=True)
class PromptLimit:
    context: int
    keep: Literal["start", "end"] | None = None
    """Which part of a longer prompt the server keeps, if it truncates."""
    counting: bool = False
    """For routes that only count tokens. Clients ask whether a text fits, so it may exceed the context."""

    @property
    def tokens(self) -> int:
        return max(2 * self.context, MIN_COUNTED_TOKENS) if self.counting else self.context

    @property
    def characters(self) -> int:
        return max(self.context * MAX_CHARACTERS_PER_TOKEN, MIN_COUNTED_CHARACTERS if self.counting else 0)

    def fit(self, text: str, count_tokens: Callable[[str], int]) -> str:
        """Return `text`, or raise PromptError if it is sure to be too long.

        A text that is only a little too long is returned, and the engine's own exact count refuses it. When
        truncating, a part is returned that is still long enough for the engine to make the exact cut.
        """
        if len(text) <= max(self.tokens * _USUAL_CHARACTERS_PER_TOKEN, _PIECE):
            return text
        if self.keep is None and len(text) > self.characters:
            raise self._too_long()
        length = tokens = 0
        while length < min(len(text), self.characters) and tokens <= self.tokens:
            start = len(text) - length - _PIECE if self.keep == "end" else length
            tokens += count_tokens(text[max(start, 0) : start + _PIECE]) - _TOKENS_PER_CUT
            length += _PIECE
        if self.keep is not None:
            return text[:length] if self.keep == "start" else text[-length:]
        if tokens > self.tokens:
            raise self._too_long()
        return text

    def check(self, body: dict[str, Any], batch_fields: tuple[str, ...]) -> int:
        """Raise PromptError for a body whose prompts are too many or too long. Return their total length."""
        items = [item for name in batch_fields for item in _items(body.get(name))]
        samples = max(body["n"], 1) if type(body.get("n")) is int else 1
        copies = max(len(items), 1)
        if copies * samples > MAX_SEQUENCES:
            raise PromptError(
                f"this request has {copies * samples:,} sequences (batch items times n); "
                f"the limit is {MAX_SEQUENCES:,}"
            )
        common = [body[name] for name in _PROMPT_FIELDS if name in body and name not in batch_fields]
        too_many_ids = any(
            isinstance(prompt, list) and len(prompt) > self.tokens and _is_token_ids(prompt)
            for prompt in common + items
        )
        shared = self._length(common + _items(body.get("label_token_ids"))[:1])
        lengths = [self._length([item]) for item in items]
        if self.keep is None and (too_many_ids or shared + max(lengths, default=0) > self.characters):
            raise self._too_long()
        total = (shared * copies + sum(lengths)) * samples
        if copies * samples > 1 and total > MAX_EXPANDED_CHARACTERS:
            raise PromptError(
                f"with a copy for each batch item and sample, this request's prompts have {total:,} "
                f"characters; the limit is {MAX_EXPANDED_CHARACTERS:,}"
            )
        return total

    def _length(self, values: list[Any]) -> int:
        """In characters, without the media that is inside messages."""
        most = max(2 * self.context, _MIN_PROMPT_PARTS)
        length = 0
        for value in values:
            if isinstance(value, str):
                length += len(value)
            elif isinstance(value, dict):
                values.extend(inner for name, inner in value.items() if name not in _NOT_TEXT)
            elif _is_token_ids(value):
                length += len(value) * _USUAL_CHARACTERS_PER_TOKEN
            elif isinstance(value, list):
                values.extend(value)
            if len(values) > most:
                raise PromptError(f"the prompt's messages and tools have more than {most:,} JSON values")
        return length

    def _too_long(self) -> PromptError:
        if self.counting:
            return PromptError(
                f"the text is longer than the limit: {self.tokens:,} tokens, {self.characters:,} characters"
            )
        return PromptError(f"the prompt is longer than the maximum context length of {self.tokens:,} tokens")


def _is_token_ids(value: object) -> bool:
    """Whether it is a list of whole numbers. Adding them up is four times as fast as asking each its type."""
    try:
        return isinstance(value, list) and bool(value) and type(value[0]) is int and type(sum(value)) is int
    except TypeError:
        return False


def _items(value: object) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) and not _is_token_ids(value) else [value]
