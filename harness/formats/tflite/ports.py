"""A TFLite model's inputs and outputs. A deployment script holds a copy of this code."""

import re
from typing import Any

Ports = dict[str, dict[str, Any]]


def ports_of(interpreter: Any) -> tuple[Ports, Ports]:
    """Return the inputs and outputs by signature name, in natural order."""
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    for key in [*interpreter.get_signature_list()][:1]:
        runner = interpreter.get_signature_runner(key)
        signed = runner.get_input_details(), runner.get_output_details()
        if {port["index"] for port in signed[0].values()} == {port["index"] for port in inputs}:
            return _sort_naturally(signed[0]), _sort_naturally(signed[1])
    return {port["name"]: port for port in inputs}, {port["name"]: port for port in outputs}


def indices_of(inputs: Ports, names: list[str]) -> list[int]:
    """Return the inputs' tensor indices, by name or, for an export, by position."""
    return [inputs[name]["index"] for name in (names if {*names} == {*inputs} else inputs)]


def _sort_naturally(ports: Ports) -> Ports:
    return dict(sorted(ports.items(), key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(9), p[0])))
