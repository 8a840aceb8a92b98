"""A server that is running already, and has OpenAI's completions or chat API."""

import re

from harness.errors import canonical
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec, EngineRuntime, Option, SearchFacts, SearchSpace


class OpenAiSpec(EngineRuntime):
    title = "An OpenAI-compatible server"
    package = backend = ""  # nothing of it runs here
    is_remote = True
    formats = ("gguf", "torch")  # which give only the prompts and the reference
    devices, cpu_devices = ("remote",), ()
    model_kinds = ("causal", "encoder_decoder")
    sets_threads = False

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        name = canonical(key, ("model", "api_key_env"), {}, "option")
        if name == "api_key_env" and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(value)):
            raise ValueError("api_key_env names the variable that holds the key, as MY_API_KEY")
        return name, str(value)

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        return {"api_key_env": "OPENAI_API_KEY", **cell.options}

    def search_space(self, facts: SearchFacts) -> SearchSpace:
        return SearchSpace()
