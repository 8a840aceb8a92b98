"""Put a conversation into a model's chat template. A deployment holds a copy of this code."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn


class ChatTemplate:
    """Renders a Hugging Face chat template, without needing transformers."""

    def __init__(self, source: str, variables: dict[str, str], markers: list[str]) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json  # Jinja's own escapes HTML
        helpers = {"raise_exception": _refuse_chat, "strftime_now": datetime.now().strftime}
        # These tags only mark the answers for training, and plain Jinja does not know them.
        for tag, plain in (("generation", "if true"), ("endgeneration", "endif")):
            source = re.sub(rf"({{%-?)\s*{tag}\s*(-?%}})", rf"\1 {plain} \2", source)
        self._template = environment.from_string(source, variables | helpers)
        self._markers = markers  # the template's own tokens

    def prompt(self, chat: str | list[dict[str, Any]]) -> str:
        """Return the text that the model answers. A plain text is a user's message."""
        if isinstance(chat, str) and any(marker in chat for marker in self._markers):
            return chat  # it is in the template already
        messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
        return self._template.render(messages=messages, add_generation_prompt=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse_chat(message: str) -> NoReturn:
    raise ValueError(f"the model's chat template refuses it: {message}")
