"""Generate a matrix file's JSON Schema for editors: `python -m harness.matrix.schema`.

It comes from the models that validate a matrix, and describes the usual spellings.
"""

import json
from typing import Any

from pydantic import create_model
from pydantic.json_schema import GenerateJsonSchema

from harness.matrix.field_types import Counts
from harness.matrix.matrix import Exclusion
from harness.matrix.models import ModelSpec
from harness.matrix.settings import Settings
from harness.matrix.targets import AXES, DURATIONS, Target
from harness.registry import runtimes

Schema = dict[str, Any]


class _Generator(GenerateJsonSchema):
    def list_schema(self, schema: Any) -> Schema:
        """Allow a single value in place of a list."""
        listed = super().list_schema(schema)
        return {"anyOf": [listed, listed["items"]]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _or_list(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def json_schema() -> str:
    matrix = create_model(
        "Matrix",
        __base__=Settings,
        models=(list[str | ModelSpec], ...),
        targets=(list[str | Target], None),
        batch_sizes=(Counts, None),
        exclude=(list[Exclusion], None),
    )
    schema = matrix.model_json_schema(schema_generator=_Generator)
    kinds = {name: definition["properties"] for name, definition in schema["$defs"].items()}
    text, number = {"type": "string"}, {"type": "integer"}
    devices = sorted({device for runtime in runtimes().values() for device in runtime.devices})
    aliases = [alias for runtime in runtimes().values() for alias in runtime.aliases]

    target = kinds["Target"]
    target["runtime"] = {"enum": [*runtimes(), *aliases]}
    target["device"] = {"anyOf": [{"enum": devices}, {**text, "pattern": r"^\w+:\d+$"}]}
    target |= dict.fromkeys(DURATIONS, text)
    target["options"]["additionalProperties"] = _or_list(target["options"]["additionalProperties"])
    target |= {axis: _or_list(target[axis]) for axis in (*AXES, "options")}
    kinds["ModelSpec"]["python"] = {**text, "pattern": r":\w+$"}
    kinds["ModelSpec"]["data"] = {"anyOf": [text, {"$ref": "#/$defs/DataSpec"}]}
    kinds["ModelSpec"]["generate"]["anyOf"].append({"type": "boolean"})
    kinds["DataSpec"] |= {"preprocessor": text, "metric": kinds["ModelSpec"]["python"]}
    kinds["ModelSpec"]["inputs"] = {
        "type": "object",
        "additionalProperties": {
            "anyOf": [{"$ref": "#/$defs/InputSpec"}, {"type": ["array", "string"]}]
        },
    }
    kinds["Exclusion"]["batch_size"] = _or_list({"anyOf": [number, text]})
    for key, default in (("close_enough", "5%"), ("max_drop", "1%")):
        schema["properties"][key] = {"type": ["number", "string"], "default": default}
    schema["patternProperties"] = {r"^(x-|\$schema)": {}}
    return json.dumps({"$schema": GenerateJsonSchema.schema_dialect, **schema}, indent=1) + "\n"


if __name__ == "__main__":
    print(json_schema(), end="")
