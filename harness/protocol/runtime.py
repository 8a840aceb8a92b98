"""Define what the orchestrator knows of a runtime. Nothing here imports the runtime itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from harness.protocol.failures import UnsupportedError
from harness.protocol.job import ModelKind, Recipe, RuntimeSettings
from harness.protocol.requirements import Requirement
from harness.protocol.tensors import Inputs

Option = bool | int | float | str
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
WITH_INT4 = (*PRECISIONS, "int4")


@dataclass(frozen=True)
class Variant:
    """Holds target keys that may make a target faster.

    Among a setting's alternatives, counts are tried in steps, for as long as a step does no harm.
    """

    precision: str | None = None
    options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    threads: int | None = None
    concurrency: int | None = None
    gain: float = 1.3  # the most that it is likely to give, which orders and prunes the search
    gentler: Sequence["Variant"] = ()  # its fallbacks, tried in order if it loses too much quality
    error: float | None = None  # the output error that a fallback aims for
    # A precision is tried before the others, however fast the leader is. A count needs no steps.
    first: bool = False

    @property
    def count(self) -> tuple[str, int] | None:
        """Return the key and the value of the count that it stands for, if any."""
        counts = {"concurrency": self.concurrency, "threads": self.threads}
        return next(((key, value) for key, value in counts.items() if value), None)


@dataclass(frozen=True)
class SearchSpace:
    precisions: Sequence[Variant] = ()  # each changes the outputs, and has its quality checked
    settings: Sequence[Sequence[Variant]] = ()  # each is a list of alternatives to a default


@dataclass(frozen=True)
class SearchFacts:
    """Holds all that a search space may depend on."""

    device: str = "cpu"  # without its index
    on_cpu: bool = True
    cpus: int = 1  # logical and usable
    cores: int = 1  # physical and usable
    architecture: str | None = None  # of the CPU, as `platform.machine()` names it
    device_precisions: Sequence[str] | None = None  # as in `Device.precisions`
    images: bool = False  # the model takes pictures, so it is probably convolutional
    small: bool = False  # a run is so short that waking threads may cost more than they give
    throughput: bool = False  # requests may overlap, since that or a `rate` is the aim
    generates: bool = False  # a request is a whole generation
    performance_cores: int | None = None  # where the CPU also has efficiency cores

    def computes_in(self, precision: str) -> bool:
        """Say whether the device supports a precision natively, as far as the probe tells."""
        return self.device_precisions is None or precision in self.device_precisions

    @property
    def counts(self) -> list[int]:
        """List the powers of two up to the CPUs, with the counts at which the hardware changes."""
        marks = {self.cpus, self.cores, self.cores // 2, self.performance_cores or 1} - {0}
        powers = {2**exponent for exponent in range(self.cpus.bit_length())}
        apart = {n for n in powers if all(not 0.8 < n / mark < 1.25 for mark in marks)}
        return sorted(marks | apart)

    @property
    def threads(self) -> list[Variant]:
        """List the thread counts worth trying. The search starts at the runtime's own default."""
        at_once = {self.performance_cores, self.cores} if self.performance_cores else set()
        return [
            Variant(
                threads=n,
                # The more threads there are, the more is lost in keeping them in step.
                gain=4 if self.small else max(1.3, (2 * n) ** 0.3 * (n < self.cores)),
                first=n in at_once or (self.small and n == 1),
            )
            for n in self.counts
            if self.on_cpu and (n != self.cores or self.cpus > 2)
        ]

    @property
    def clients(self) -> list[int]:
        """List the concurrencies worth trying."""
        counts = self.counts if self.on_cpu else [2, 4]
        return [n for n in counts if n > 1 and self.throughput]

    def with_clients(self, count: int, threads: int | None = None) -> Variant:
        """Make the variant in which several requests are in flight."""
        gain = max(2, self.cores**0.6 * self.on_cpu)
        threads = threads if self.on_cpu else None
        return Variant(concurrency=count, threads=threads, gain=gain, first=count == self.cores)

    @property
    def sharing(self) -> list[Variant]:
        """List the `threads` variants, and those in which each client has a share of the CPUs."""
        return self.threads + [self.with_clients(n, max(1, self.cpus // n)) for n in self.clients]


@dataclass(frozen=True)
class CellSpec:
    """Holds all that a cell's settings may depend on: its target, scenario, model and probe."""

    device: str = "cpu"  # without its index
    index: int | None = None
    host: str = "python"
    precision: str = "fp32"  # to compute in; "auto" leaves that to the runtime
    threads: int | None = None  # None leaves them to the runtime
    options: Mapping[str, Option] = field(default_factory=dict)
    clients: int = 1  # the requests that may be in flight at once
    inference_only: bool = False
    model_precision: str = "fp32"  # as stored
    shapes_vary: bool = False  # from one run to the next
    stateful_module: bool = False  # a run of the PyTorch module changes it
    generates: bool = False
    version: str | None = None  # of the runtime
    architecture: str | None = None  # of the CPU, as `platform.machine()` names it
    processor: str | None = None  # the name of the CPU, and of the device if that is another
    cores: int = 1  # physical and usable
    device_precisions: Sequence[str] | None = None  # as in `Device.precisions`


class Runtime:
    """Specifies a runtime. An entry point of the group `harness.runtimes` names a subclass.

    Code that runs in another process is named as "module:attribute", and is not imported here.
    """

    title: str  # as people write it
    package: str  # the Python package that is the runtime
    backend: str  # its Backend
    formats: Sequence[str]  # the model formats that it loads, the one that it prefers first

    devices: Sequence[str] = ("cpu",)
    cpu_devices: Sequence[str] = ("cpu",)  # those that compute on the CPU, and are interleaved
    precisions: Sequence[str] = ("fp32",)
    sets_threads = False  # whether it supports setting `threads`
    # Variables for every child process, such as the one that turns its telemetry off.
    environment: ClassVar[Mapping[str, str]] = {}
    deploy_template: Path | None = None  # its part of the script that `pick --out` writes

    packages: Sequence[Requirement] = ()  # if any, its own environment, built on first use
    converter: str | None = None  # a function from a Conversion to a Converted
    converter_packages: Sequence[Requirement] = ()  # if any, it runs in an environment of these
    converts_module = False  # it starts from the PyTorch module, at fixed sizes, and not a file
    generates = False  # whether its backend has `prepare_decoder`

    # The rest serves the built-in runtimes, and may change between releases.
    aliases: Sequence[str] = ()
    deploy_packages: Sequence[str] = ()  # that a deployment needs besides `package`
    generations_at_once = 1  # in a deployment's server, unless the target says
    is_remote = False  # it is a server at a target's `url`
    device_aliases: ClassVar[Mapping[str, str]] = {}
    colour = "#808080"  # in charts; the built-in ones are from Okabe and Ito's palette
    default_options: ClassVar[Mapping[str, Option]] = {}  # left out of a target's name
    # Options that a key of the target stands for, since the grid and the output check need it.
    reserved_options: ClassVar[Mapping[str, str]] = {}
    ignored_variables: Sequence[str] = ()  # would change a measurement unseen, so are unset
    thread_variables: Sequence[str] = ()  # hold its tools to a CPU quota, in the exporter
    converted_format: str | None = None  # of the converter's files, where that is another
    hosts: Sequence[str] = ("python",)
    host_launcher: str | None = None  # builds a native host, and returns what starts it
    profiler: str | None = None  # its Profiler
    profile_completer: str | None = None  # adds to a recording what the profiler left out

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        """Return one of a target's `options` in its usual spelling, or raise ValueError."""
        raise ValueError(f"{self.title} takes no options")

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        """Return the settings that the backend and the deployment script apply, as JSON data.

        This is a pure function. The key `environment` may hold variables for the process, and
        `conversion` options for the converter. It raises UnsupportedError or UnavailableError
        for a cell that cannot be run as asked.
        """
        return {"device": cell.device, "threads": cell.threads, "options": dict(cell.options)}

    def search_space(self, facts: SearchFacts) -> SearchSpace:
        """Return what `tune` may try: by default each lower precision, and other thread counts."""
        exact = ("fp32", "tf32") if facts.on_cpu else ("fp32",)
        lower = [name for name in self.precisions if name not in exact and facts.computes_in(name)]
        return SearchSpace(
            [Variant(name, gain=4) for name in lower], [facts.threads] if self.sets_threads else []
        )

    def converts(self, device: str, precision: str) -> bool:
        """Say whether the model needs `converter` at this precision, even with no `conversion`."""
        return self.converter is not None and precision != "fp32"

    def backend_for(self, settings: RuntimeSettings) -> str:
        return self.backend

    def why_not_profiled(self, options: Mapping[str, Option]) -> str | None:
        return None if self.profiler else f"{self.title}'s profiler is not read"

    def notes(self, clients: int) -> list[str]:
        """List what a reader of a cell's figure should know of the runtime."""
        return []

    def has_device(self, kind: str) -> bool:
        return kind in self.devices

    def packages_for(self, device: str) -> Sequence[Requirement]:
        return self.packages

    def missing_packages(self, device: str) -> list[str]:
        """List the packages that a present device needs in a separate environment."""
        return []

    def check_installation(self) -> str | None:
        """Say what is wrong with the installed packages and how to fix it, or return None."""
        return None

    def needs_compiler(self, settings: RuntimeSettings) -> bool:
        """Say whether a deployment needs a C++ compiler, to be installed or to run."""
        return False

    def requirement(self, device: str, version: str, packages: Sequence[str]) -> str:
        """Return the pip requirement without its version. `packages` are the target's."""
        return self.package


class EngineRuntime(Runtime):
    """Specifies a runtime that only generates. Its converter starts from a Hugging Face folder."""

    formats: Sequence[str] = ("torch",)
    generates = converts_module = sets_threads = True
    model_kinds: Sequence[ModelKind] = ("causal",)  # that it runs
    # Its `quantization` options by precision. The first of each is the default.
    schemes: ClassVar[Mapping[str, Sequence[str]]] = {}
    tuned_schemes: Sequence[str] = ()  # that `tune` tries in turn where int4 loses too much
    quantises_own_file = False  # a lower precision is made from its fp32 file, given as `path`

    def converts(self, device: str, precision: str) -> bool:
        return True

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        known = [scheme for schemes in self.schemes.values() for scheme in schemes]
        if key.lower().replace("isation", "ization") != "quantization" or not known:
            raise ValueError(f"{self.title} takes no option{' but quantization' if known else 's'}")
        if (scheme := str(value).lower()) not in known:
            raise ValueError(f"quantization is one of {', '.join(known)}, not '{value}'")
        return "quantization", scheme

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        """Return the settings that every engine has. Its clients share the cores."""
        return {
            "device": cell.device,
            "index": cell.index or 0,
            "threads": cell.threads or max(1, cell.cores // cell.clients),
            "conversion": self._conversion(cell),
        }

    def _conversion(self, cell: CellSpec) -> dict[str, Option]:
        """Return the converter's options, which name the cell's scheme."""
        schemes, asked = self.schemes.get(cell.precision, ()), cell.options.get("quantization")
        if asked and cell.model_precision != "fp32":
            raise UnsupportedError(f"the model is {cell.model_precision} already")
        if asked and asked not in schemes:
            precision = next(name for name, known in self.schemes.items() if asked in known)
            raise UnsupportedError(f"`quantization: {asked}` goes with `precision: {precision}`")
        is_converted = schemes and cell.model_precision == "fp32"
        return {"quantization": asked or schemes[0]} if is_converted else {}

    def search_space(self, facts: SearchFacts) -> SearchSpace:
        """Start with 8 bits, which usually keep the quality. The gains are over PyTorch in fp32."""
        fallbacks = [Variant("int4", {"quantization": scheme}) for scheme in self.tuned_schemes]
        variants = {
            "int8": Variant("int8", gain=7, first=True),
            "int4": Variant("int4", gain=10, gentler=fallbacks),
            "fp16": Variant("fp16", gain=5 if facts.on_cpu else 10),
        }
        offered = [name for name in variants if name in self.precisions and facts.computes_in(name)]
        return SearchSpace([variants[name] for name in offered], [facts.threads])


class Calibration(Protocol):
    """Holds batches of inputs that show a quantiser how large activations get."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Inputs]:
        """Yield the batches. Samples that a converter has read are no longer scored."""

    def example(self) -> Inputs:
        """Return one batch, for a converter that needs only its shapes and types."""

    @property
    def note(self) -> str:
        """Describe what the batches are made of, for the results."""


@dataclass(frozen=True)
class Conversion:
    """Describes a converter's task. Inputs and outputs keep their types, which all cells share."""

    path: Path  # the model, in one of the runtime's `formats`
    out: Path  # an empty folder, which becomes a cache entry
    precision: str  # fp32, fp16, bf16, int8 or int4
    shapes: dict[str, list[int]]  # by input, with -1 on a free axis
    calibration: Calibration
    options: Mapping[str, Option] = field(default_factory=dict)  # the settings' `conversion`
    recipe: Recipe | None = None  # with `converts_module`, in place of `path`
    generates: bool = False  # the file is part of a generation, for which nothing is calibrated


@dataclass(frozen=True)
class Converted:
    """Holds a converter's answer."""

    file: Path  # inside `out`
    notes: Sequence[str] = ()  # shown beside the cell
    weight_bytes: int | None = None  # where the files hold much besides the weights
