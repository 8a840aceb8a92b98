"""Define the base class of the project's pydantic models."""

from functools import cache
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter

Interval = tuple[float, float]


class DataModel(BaseModel):
    def replace(self, **changes: Any) -> Self:
        """Return a copy with these changes. Unlike `model_copy`, it checks names and types."""
        checked = {
            name: _adapter(type(self), name).validate_python(value)
            for name, value in changes.items()
        }
        return self.model_copy(update=checked)


@cache
def _adapter(kind: type[BaseModel], field: str) -> TypeAdapter[Any]:
    annotation: Any = kind.model_fields[field].annotation
    return TypeAdapter(annotation)
