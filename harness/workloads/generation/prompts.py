"""Put a prompt's tokens into the forms that a server takes, and compare its text with tokens."""

from pathlib import Path
from typing import Any

from harness.data.chats import ChatTemplate

_PLACEHOLDER = "\ue000"


class Spelling:
    def __init__(self, tokenizer_file: Path, chat: dict[str, Any] | None) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(tokenizer_file))
        self._tokenizer.no_truncation()
        self._added = set(self._tokenizer.encode("").ids)  # which a server adds by itself
        template = ChatTemplate(**chat).prompt(_PLACEHOLDER) if chat else _PLACEHOLDER
        self._before, _, self._after = template.partition(_PLACEHOLDER)

    def text(self, tokens: list[int]) -> str:
        """Spell out a prompt, with any chat template that it holds."""
        start = int(tokens[0] in self._added)
        end = len(tokens) - int(tokens[-1] in self._added)
        return str(self._tokenizer.decode(tokens[start:end], skip_special_tokens=False))

    def message(self, tokens: list[int]) -> str:
        """Return what the user says in a prompt, which a chat API puts into the template again."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        said = text.removeprefix(self._before).removesuffix(self._after)
        return str(said if self._after else self.text(tokens))

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def agreeing(self, text: str, expected: list[int]) -> int:
        """Count the first tokens of `expected` that a text agrees with."""
        text = "".join(text.split())  # servers differ in the spaces that they keep
        for count in range(len(expected)):
            start = self._tokenizer.decode(expected[: count + 1]).rstrip("\ufffd")
            if not text.startswith("".join(start.split())):
                return count
        return len(expected)
