"""List the ways to run a model that its runtimes suggest and the matrix allows."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from harness.build.models import Described, batch_sizes
from harness.engine.probe import Probed, Survey
from harness.matrix.matrix import Matrix
from harness.matrix.support import why_not_loadable
from harness.matrix.targets import SERVER_KEYS, Target
from harness.protocol.runtime import SearchFacts, SearchSpace, Variant

Choices = tuple[int, ...]  # an alternative for each setting, where 0 is its default

_GROWING_BATCHES: list[int | None] = [1, 4, 16, 64]
_BATCH_GAIN = 3
_SMALL_BYTES = 8_000_000


@dataclass(frozen=True)
class _OfServer(Variant):
    workers: int | None = None
    max_batch: int | None = None
    batch_wait: float | None = None

    @property
    def count(self) -> tuple[str, int] | None:
        counts = {"workers": self.workers, "max_batch": self.max_batch}
        return next(((key, value) for key, value in counts.items() if value), None)


@dataclass(eq=False)
class Family:
    """Groups the candidates of one runtime, device and precision, which share their quality."""

    variant: Variant
    settings: list[list[Variant]]  # each with its alternatives; the batch size comes last
    candidates: dict[Choices, "Candidate"] = field(default_factory=dict)
    fallback_for: "Family | None" = None  # it is tried only if that family loses too much quality

    @property
    def plain(self) -> "Candidate":
        return next(iter(self.candidates.values()))

    @property
    def is_lossy(self) -> bool:
        return self.variant.precision is not None


@dataclass(frozen=True, eq=False)
class Candidate:
    family: Family
    choices: Choices
    probed: Probed
    batch_size: int | None

    @property
    def target(self) -> Target:
        return self.probed.target

    @property
    def key(self) -> tuple[int | None, str]:
        return self.batch_size, self.target.label

    def neighbours(self) -> Iterator[tuple["Candidate", int]]:
        """Yield each candidate one setting away, with that setting's index. Batches only grow."""
        for at, alternatives in enumerate(self.family.settings):
            step = at == len(self.choices) - 1
            for choice in [self.choices[at] + 1] if step else range(len(alternatives)):
                choices = (*self.choices[:at], choice, *self.choices[at + 1 :])
                if choices != self.choices and choices in self.family.candidates:
                    yield self.family.candidates[choices], at


def families_of(matrix: Matrix, model: Described, survey: Survey, objective: str) -> list[Family]:
    """Build a model's search space. Whatever a target of the matrix sets stays fixed."""
    sizes = sorted(batch_sizes(matrix, model.spec, model), key=lambda size: size or 0)
    if not (matrix.batch_sizes_of(model.spec) or model.shapes.own_batch):
        sizes = _GROWING_BATCHES
    asked, families = {target.label: target for target in matrix.targets}, list[Family]()
    seen: set[object] = set()
    for probed in survey.probed:
        target = asked[probed.asked]
        allowed = [size for size in sizes if not matrix.why_skipped(model.label, size, target)]
        refused = why_not_loadable(model.spec, target.runtime_spec, model.description.plan)
        if probed.failure or refused or not allowed:
            continue
        facts = _facts(probed, model, survey, objective == "throughput" or target.load.has_queue)
        grows = objective == "throughput" and not target.is_called  # a request is one sample
        for family in _families(target, probed, model, facts, allowed if grows else allowed[:1]):
            # Two targets may lead to one candidate, which then belongs to the first.
            family.fallback_for = family.fallback_for if family.fallback_for in families else None
            family.candidates = {k: c for k, c in family.candidates.items() if c.key not in seen}
            seen |= {candidate.key for candidate in family.candidates.values()}
            if family.candidates:
                families.append(family)
    return families


def _facts(probed: Probed, model: Described, survey: Survey, throughput: bool) -> SearchFacts:
    return SearchFacts(
        device=probed.target.kind,
        on_cpu=probed.target.on_cpu,
        cpus=probed.thread_limit or survey.machine.usable_cpus,
        cores=probed.cores,
        performance_cores=probed.performance_cores,
        architecture=probed.architecture,
        device_precisions=probed.device_precisions,
        images=any(len(model_input.axes) > 3 for model_input in model.shapes.inputs),
        small=(model.description.size_bytes or 0) < _SMALL_BYTES,
        throughput=throughput,
        generates=model.spec.workload.uses_decoder,
    )


def _families(
    asked: Target, probed: Probed, model: Described, facts: SearchFacts, sizes: list[int | None]
) -> Iterator[Family]:
    has_clients = facts.throughput and not (facts.generates or asked.served)
    try:
        space = asked.runtime_spec.search_space(replace(facts, throughput=has_clients))
    except Exception:  # a plug-in's mistake costs only its own variants
        traceback.print_exc(limit=0)
        space = SearchSpace()
    of_server = _server_settings(facts) if asked.served and facts.throughput else []
    settings = [[Variant(), *alternatives] for alternatives in (*space.settings, *of_server)]
    settings.append([Variant(gain=_BATCH_GAIN)] * len(sizes))

    def family(variant: Variant, fallback_for: Family | None = None) -> Family | None:
        new_family, seen = Family(variant, settings, fallback_for=fallback_for), set[object]()
        for choices in product(*(range(len(setting)) for setting in settings)):
            chosen = [setting[at] for setting, at in zip(settings, choices, strict=True)]
            varied, size = _varied(asked, probed, [variant, *chosen]), sizes[choices[-1]]
            if varied and (size, varied.asked) not in seen:  # the matrix may set it already
                seen.add((size, varied.asked))
                new_family.candidates[choices] = Candidate(new_family, choices, varied, size)
        return new_family if new_family.candidates else None

    model_precision = model.description.precision
    if asked.precision in (None, "fp32", "auto", model_precision):
        # A quantised file that is judged against its original must prove its quality.
        own = model_precision if model.original and model_precision != "fp32" else None
        yield from filter(None, [family(Variant("auto" if asked.precision == "auto" else own))])
    for variant in space.precisions if model_precision == "fp32" else ():
        last = None
        for form in (variant, *variant.gentler):
            if new_family := family(form, last):
                yield (last := new_family)


def _server_settings(facts: SearchFacts) -> list[list[Variant]]:
    """List the alternatives to a server with one worker, which takes one request at a time."""
    if facts.generates:  # its workers are threads, and share the model
        return [[_OfServer(workers=n, gain=2) for n in (2, 4, 8, 16)]]
    counts = [n for n in facts.counts if 1 < n <= max(2, facts.cores)] if facts.on_cpu else [2, 4]
    batches = (4, 16) if facts.on_cpu else (8, 32, 128)
    return [
        [_OfServer(workers=n, gain=facts.with_clients(n).gain) for n in counts],
        [_OfServer(max_batch=n, gain=2 if facts.on_cpu else 8) for n in batches],
        [_OfServer(batch_wait=ms, gain=1.2) for ms in (2.0, 10.0)],
    ]


def _varied(asked: Target, probed: Probed, variants: Sequence[Variant]) -> Probed | None:
    """Apply variants to a target. Return None if the matrix or the device rules one out."""
    given = asked.model_dump(exclude_defaults=True, exclude={"name"})
    keys: dict[str, Any] = {
        name: value
        for variant in variants
        for name in ("precision", "threads", "concurrency", *SERVER_KEYS)
        if (value := getattr(variant, name, None))
    }
    options = {key: value for variant in variants for key, value in variant.options.items()}
    wanted = [(given, keys), (asked.options, options)]
    if any(fixed.get(key, value) != value for fixed, new in wanted for key, value in new.items()):
        return None
    if probed.known_options is not None and options.keys() - set(probed.known_options):
        return None
    try:
        target = Target.model_validate(given | keys | {"options": asked.options | options})
    except ValueError:  # as for a wait with no batch to wait for
        return None
    if target.served and (target.threads or 0) * (target.workers or 0) > 2 * probed.cores:
        return None
    name = target.label
    if probed.target.label != asked.replace(name=None).label:  # named, or numbered
        added = [
            part for part in target.differences().items() if part not in asked.differences().items()
        ]
        name = "-".join([probed.target.label, *(part for _, part in added)])
    keys["options"] = target.options
    return Probed(
        **dict(probed)
        | {
            "asked": name,
            "target": probed.target.replace(**keys | {"name": name}),
            "info": probed.info.replace(**keys),
        }
    )
