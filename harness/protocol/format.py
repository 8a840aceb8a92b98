"""Define what the orchestrator knows of a model format, one per folder of harness/formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from harness.protocol.requirements import Requirement
from harness.protocol.runtime import Option

MODULE = "torch"  # the format of a model that is built by a recipe, and exported to the others


@dataclass(frozen=True)
class Reference:
    """Describes a way to compute the outputs that cells are checked against."""

    name: str
    runtime: str
    options: Mapping[str, Option] = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    """Describes a model format. Its "module:function" names are run in the exporter."""

    title: str  # as people write it
    key: str  # the matrix key that names such a file
    suffix: str
    references: Sequence[Reference]  # the first that can load the model is used
    describe: str
    usual_files: Sequence[str] = ()  # its names in a Hugging Face folder, as Optimum exports one
    export: str | None = None  # from a PyTorch module
    export_decoder: str | None = None  # from one that generates, with its cache and its encoder
    export_packages: Sequence[str] = ()  # if any, `export` runs in an environment of just these
    describe_packages: Sequence[Requirement] = ()  # and so does `describe`
    only_generates: bool = False  # so `generate` is implied, and `reference` names the original
    static: bool = False  # an export has one fixed shape
    # Gives a function from inputs to the Selections of a run, if the model can make any.
    selections: str | None = None
    copy: str | None = None  # makes plain files of linked ones, which runtimes refuse
    reshape: str | None = None  # declares other input shapes, where its runtimes cannot
