"""A TFLite model's inputs and outputs. A deployment script holds a copy of this code."""

import re
from typing import Any

Ports = dict[str, dict[str, Any]]


def ports_of(interpreter: Any) -> tuple[Ports, Ports]:
    """By their signature's names, in the order of their numbers. The graph's own is arbitrary."""
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    for key in [*interpreter.get_signature_list()][:1]:
        runner = interpreter.get_signature_runner(key)
        signed = runner.get_input_details(), runner.get_output_details()
        if {each["index"] for each in signed[0].values()} == {each["index"] for each in inputs}:
            return _in_order(signed[0]), _in_order(signed[1])
    return {each["name"]: each for each in inputs}, {each["name"]: each for each in outputs}


def indices_of(inputs: Ports, names: list[str]) -> list[int]:
    """An export knows its inputs only by their places."""
    return [inputs[name]["index"] for name in (names if {*names} == {*inputs} else inputs)]


def _in_order(ports: Ports) -> Ports:
    return dict(sorted(ports.items(), key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(9), p[0])))
