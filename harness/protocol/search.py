"""What a runtime tells `harness tune` is worth trying."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    """Keys of a target that may make it faster."""

    precision: str | None = None
    options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    threads: int | None = None
    concurrency: int | None = None
    gain: float = 1.3  # the most that it is likely to give, which orders and prunes the search
    gentler: Sequence["Variant"] = ()  # tried in order, where this one loses too much
    error: float | None = None  # that a gentler one aims for


@dataclass(frozen=True)
class SearchSpace:
    precisions: Sequence[Variant] = ()  # each changes the outputs, and has its quality checked
    settings: Sequence[Sequence[Variant]] = ()  # each is a list of alternatives to a default


@dataclass(frozen=True)
class SearchFacts:
    """All that a search space may depend on."""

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

    def computes_in(self, precision: str) -> bool:
        """Without emulating it, as far as the probe tells."""
        return self.device_precisions is None or precision in self.device_precisions

    @property
    def threads(self) -> list[Variant]:
        """The counts worth trying besides the usual one, which is a thread a core."""
        counts = {1, self.cores // 2, self.cpus} - {0, self.cores} if self.on_cpu else set()
        return [Variant(threads=n, gain=4 if self.small else 1.3) for n in sorted(counts)]

    @property
    def clients(self) -> list[int]:
        """The concurrencies worth trying."""
        counts = {2, self.cores // 2, self.cores, self.cpus} if self.on_cpu else {2, 4}
        return sorted(counts - {0, 1}) if self.throughput else []

    @property
    def sharing(self) -> list[Variant]:
        """`threads`, and for throughput several requests at once, each with its share of those."""
        return self.threads + [
            Variant(concurrency=n, threads=max(1, self.cpus // n) if self.on_cpu else None, gain=2)
            for n in self.clients
        ]
