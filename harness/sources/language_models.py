"""Tell from its configuration alone whether a named model is one that generates."""

import re
from contextlib import suppress
from typing import Any

from harness.protocol.failures import CellError
from harness.sources.hub import Repository

_GENERATES = re.compile(r"ForCausalLM$|LMHeadModel$|^WhisperForConditionalGeneration$")
_NEW_TOKENS = 64  # so that a request's length does not depend on a made-up prompt


def implied_keys(entry: Any, has_data: bool) -> dict[str, Any]:
    """Return `generate` for a causal language model or Whisper, and nothing for another entry."""
    if not (isinstance(entry, dict) and entry.keys() - {"name", "data"} == {"huggingface"}):
        return {}
    with suppress(CellError):  # it is reported when the model is read
        files = Repository(str(entry["huggingface"]), "huggingface")
        names = files.json("config.json").get("architectures") or []
        if any(map(_GENERATES.search, names)) and not files.is_sentence_model():
            return {"generate": True if has_data else {"new_tokens": _NEW_TOKENS}}
    return {}
