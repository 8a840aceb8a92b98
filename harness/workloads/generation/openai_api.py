"""Read the requests of OpenAI's completions and chat APIs, and write their replies."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# Fields that would change the answer, and the values with which they do not.
_NOT_OFFERED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tools": ([],),
    "logprobs": (False,),
    "echo": (False,),
    "response_format": ({"type": "text"},),
}


@dataclass(frozen=True)
class Limits:
    """Says where a request's generation ends."""

    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignores_end: bool = False

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Limits":
        for name, harmless in _NOT_OFFERED.items():
            if body.get(name) not in (None, *harmless):
                raise ValueError(f"this server does not offer `{name}`")
        most = body.get("max_completion_tokens") or body.get("max_tokens")
        if most is not None and (type(most) is not int or most < 1):
            raise ValueError("`max_tokens` is a whole number of at least 1")
        stop = body.get("stop") or []
        stop = stop if isinstance(stop, list) else [stop]
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError("`stop` is a text, or a list of texts")
        return cls(most, tuple(stop), body.get("ignore_eos") is True)

    def cut(self, text: str) -> tuple[str, bool]:
        """Return the text up to any stop text, and whether there is one."""
        ends = [text.index(stop) for stop in self.stop if stop in text]
        return text[: min(ends, default=None)], bool(ends)

    def settled(self, text: str) -> str:
        """Leave out an end that may turn out to start a stop text, or is half of a character."""
        text = text.rstrip("\ufffd")
        return text[: max(0, len(text) + 1 - max(map(len, self.stop), default=1))]


def messages_of(body: dict[str, Any]) -> list[dict[str, str]]:
    """Read a chat's messages, whose content is a text or a list of text parts."""
    try:
        messages = [
            {
                "role": {"developer": "system"}.get(message["role"], message["role"]),
                "content": content
                if isinstance(content := message["content"], str)
                else "".join(part["text"] for part in content),
            }
            for message in body["messages"]
        ]
    except (KeyError, TypeError):
        messages = []
    if not messages:
        raise ValueError(
            "`messages` is a list of objects, each with a `role` and a text as `content`"
        )
    return messages


@dataclass(frozen=True)
class Replies:
    """Writes the replies to one request."""

    model: str
    is_chat: bool
    id: str = field(default_factory=lambda: f"cmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, text: str, finish_reason: str) -> dict[str, Any]:
        content = (
            {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        )
        return self._reply("chat.completion", [{**content, "finish_reason": finish_reason}])

    def chunk(
        self, text: str, finish_reason: str | None = None, is_first: bool = False
    ) -> dict[str, Any]:
        role = {"role": "assistant"} if is_first else {}
        content = {"delta": {**role, "content": text}} if self.is_chat else {"text": text}
        return self._reply("chat.completion.chunk", [{**content, "finish_reason": finish_reason}])

    def empty_chunk(self) -> dict[str, Any]:
        return self._reply("chat.completion.chunk", [])

    def _reply(self, chat_object: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": chat_object if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": [{"index": 0, "logprobs": None, **choice} for choice in choices],
        }
