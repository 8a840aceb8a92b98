"""Turn a text, a pair of texts or a conversation into a model's inputs."""

from functools import cache
from pathlib import Path
from typing import Any

from harness.data.chats import ChatTemplate

_LONGEST_TEXT = 200_000  # characters; a tokenizer needs about 170 bytes for each


def preprocessor(kind: str, folder: Path, **settings: Any) -> "Tokenizing":
    return Tokenizing(folder, **settings)


def decode(*values: Any) -> tuple[Any, ...]:
    return values


def as_request(*values: Any) -> Any:
    return values[0] if len(values) == 1 and isinstance(values[0], str) else list(values)


def from_request(given: Any) -> tuple[Any, ...]:
    """Read a text, or a list whose items are texts or lists of words, passages or messages."""
    values = given if _is_list_of(str | list, given) else [given]
    if not all(isinstance(value, str) or _is_list_of(str | dict, value) for value in values):
        raise ValueError("the input is a text, or a list of texts")
    return tuple(values)


def _is_list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


class Tokenizing:
    """Tokenize a text or a pair, cut to the model's limit unless it must stay `whole`."""

    def __init__(
        self, folder: Path, whole: bool = False, chat: dict[str, Any] | None = None
    ) -> None:
        from tokenizers import Tokenizer

        @cache
        def cutting(**truncation: Any) -> Any:
            tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
            if truncation:
                tokenizer.enable_truncation(**truncation)
            elif whole:
                tokenizer.no_truncation()
            return tokenizer

        self._tokenizer, self._whole = cutting, whole
        self.chat = ChatTemplate(**chat) if chat else None
        self.limit: int = (cutting().truncation or {}).get("max_length", 2**20)

    def __call__(self, *texts: Any) -> dict[str, Any]:
        if self.chat:
            if texts[1:]:
                raise ValueError("a chat model takes one text; name its column with --text")
            return _as_inputs(self.as_written(self.chat.prompt(texts[0])))
        if isinstance(texts[0], list):
            raise ValueError("it lists messages, which need a model with a chat template")
        if self._whole:
            _check_length(texts)
        return _as_inputs(self._tokenizer().encode(*(text[:_LONGEST_TEXT] for text in texts)))

    def as_written(self, text: str) -> Any:
        """Tokenize a text that holds its special tokens already."""
        _check_length((text,))
        return self._tokenizer().encode(text, add_special_tokens=False)

    def as_prompt(self, text: str) -> list[int]:
        """Tokenize a text that is to be continued, and so goes into no chat template."""
        _check_length((text,))
        return list(self._tokenizer().encode(text).ids)

    def windows(self, *texts: str, length: int = 0, overlap: int = 0) -> list[tuple[Any, Any]]:
        """Cover the last text with windows, and give each one's inputs and its tokens."""
        _check_length(texts)
        strategy = "only_second" if texts[1:] else "only_first"
        first = self._tokenizer(
            max_length=length or self.limit, stride=overlap, strategy=strategy
        ).encode(*texts)
        return [(_as_inputs(tokens), tokens) for tokens in (first, *first.overflowing)]

    def cut(self, text: str, tokens: int) -> str:
        """Return the start of a text that makes at most so many tokens."""
        kept = self._tokenizer(max_length=tokens).encode(
            text[:_LONGEST_TEXT], add_special_tokens=False
        )
        return text[: max(end for _, end in kept.offsets)] if kept.overflowing else text


def _check_length(texts: tuple[str, ...]) -> None:
    if (length := max(map(len, texts))) > _LONGEST_TEXT:
        raise ValueError(f"its text has {length:,} characters, and the limit is {_LONGEST_TEXT:,}")


def _as_inputs(tokens: Any) -> dict[str, Any]:
    return {
        "input_ids": tokens.ids,
        "attention_mask": tokens.attention_mask,
        "token_type_ids": tokens.type_ids,
        "position_ids": range(len(tokens.ids)),
    }
