"""Define what an environment of a runtime or a converter may hold besides pip's requirements."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Borrowed:
    """Names a large dependency that is left out, since a converter can import harness's own."""

    name: str


@dataclass(frozen=True)
class SourceBuild:
    """Describes a library that is compiled for this CPU, once the packages are installed."""

    function: str  # "module:function", which takes a Build, the environment's Python and this
    source: str  # the requirement whose source archive holds it
    options: tuple[str, ...] = ()


Requirement = str | Borrowed | SourceBuild
