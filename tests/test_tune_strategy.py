"""The tuner's strategy on scripted costs, against an exhaustive search of the same space."""

import math
import random
from itertools import product
from statistics import fmean
from unittest.mock import Mock

import pytest
from journals import Synthetic

from harness.commands.tune.space import Candidate, Family, families_of
from harness.commands.tune.standings import Evidence, Standings
from harness.commands.tune.strategy import finalists, first_candidates, next_candidates
from harness.engine.probe import Survey, unprobed
from harness.matrix.reading import load_matrix
from harness.matrix.support import why_unsupported
from harness.matrix.targets import Target
from harness.protocol.runtime import Variant
from harness.quality.records import Check
from harness.results.records import Actual, Goal
from harness.results.summary import unranked

SETTINGS = [[1, 1.5, 1.5], [1, 1.3], [1, 1.2, 1.2], [1]]  # best-case gains; the last is the batch


def family_of(runtime, variant=None, fallback_for=None):
    family = Family(
        variant or Variant(),
        [[Variant(gain=g) for g in gains] for gains in SETTINGS],
        fallback_for=fallback_for,
    )
    kind = f"{family.variant.precision or 'fp32'}{family.variant.error or ''}"
    for choices in product(*(range(len(gains)) for gains in SETTINGS)):
        name = f"{runtime}-cpu-{kind}-{''.join(map(str, choices))}"
        target = Target(runtime=runtime, precision=family.variant.precision, name=name)
        family.candidates[choices] = Candidate(family, choices, unprobed(target), 1)
    return family


def scripted_costs(families, rng):
    """Each setting multiplies a family's cost, and gains at most what its runtime declares."""
    base = {runtime: rng.uniform(10, 14) for runtime in ("torch", "ort", "openvino")}
    costs = {}
    for family in families:
        own = base[family.plain.target.runtime] / rng.uniform(0.8, family.variant.gain)
        factors = [[1, *(rng.uniform(1 / gain, 1.3) for gain in gains[1:])] for gains in SETTINGS]
        for choices, candidate in family.candidates.items():
            costs[candidate] = own * math.prod(map(list.__getitem__, factors, choices))
    return costs


def search(families, costs, rng, errors=None, budgets=None, noise=0.0, threads=None):
    """Screen as the tuner does, on a machine that drifts by up to 30% from round to round."""
    run, goal = Synthetic(), Goal(objective="latency", budgets=budgets or {})
    candidates, standings = first_candidates(families), None
    for number in range(200):
        drift = rng.uniform(1, 1.3)
        for candidate in dict.fromkeys(
            [*candidates, *(standings.eligible[:1] if standings else [])]
        ):
            run.cell(
                candidate.target.label,
                [costs[candidate] * drift * rng.lognormvariate(0, noise)],
                spec={"precision": candidate.family.variant.precision or "fp32"},
                block=str(number),
                actual=Actual(threads=(threads or {}).get(candidate.target.runtime)),
                check=Check(error=(errors or {}).get(candidate.family, 1e-6), tolerance=1),
            )
        results = unranked(run.records)
        standings = Standings(families, results, None, goal, Evidence(0, 0, 0.01))
        if not (candidates := next_candidates(standings)):
            return standings
    raise AssertionError("the search does not end")


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("seed", range(5))
def test_a_fraction_of_the_space_finds_nearly_the_best_of_all(seed, noise):
    rng = random.Random(seed)
    families = [family_of(runtime) for runtime in ("torch", "ort", "openvino")]
    families.append(family_of("ort", Variant("int8", gain=3)))
    costs = scripted_costs(families, rng)
    standings = search(families, costs, rng, budgets={"error": 0.1}, noise=noise)
    assert costs[finalists(standings)[0]] <= 1.1 * min(costs.values())
    assert len(standings.cells) <= len(costs) / 2


def test_a_lower_precision_that_nothing_can_judge_is_measured_and_never_wins():
    families = [exact := family_of("ort"), lossy := family_of("ort", Variant("int8", gain=3))]
    costs = dict.fromkeys(exact.candidates.values(), 10) | dict.fromkeys(
        lossy.candidates.values(), 4
    )
    standings = search(families, costs, random.Random(0))
    assert standings.having("unproven") == [lossy.plain]
    assert finalists(standings)[0] is exact.plain  # no setting earned its place either


@pytest.mark.parametrize(("error", "needs_fallback"), [(0.05, False), (0.5, True)])
def test_a_fallback_is_tried_only_where_the_plain_form_loses_too_much(error, needs_fallback):
    plain = family_of("ort", Variant("int8", gain=3))
    useless = family_of("ort", Variant("int8", error=0.3), fallback_for=plain)
    fallback = family_of("ort", Variant("int8", error=0.08), fallback_for=useless)
    times = {family_of("ort"): 10, plain: 4, useless: 5, fallback: 6}
    costs = {c: ms for family, ms in times.items() for c in family.candidates.values()}
    errors = {plain: error, useless: 0.3, fallback: 0.08}
    standings = search([*times], costs, random.Random(0), errors, {"error": 0.1})
    assert finalists(standings)[0].family is (fallback if needs_fallback else plain)
    assert (fallback.plain in standings.cells) == needs_fallback
    assert useless.plain not in standings.cells  # the error that it aims for is over budget


def test_a_runtime_that_cannot_catch_up_is_left_at_its_defaults():
    families = [slow := family_of("torch"), quick := family_of("ort")]
    costs = dict.fromkeys(slow.candidates.values(), 50) | dict.fromkeys(
        quick.candidates.values(), 10
    )
    standings = search(families, costs, random.Random(0))
    assert [candidate for candidate in standings.cells if candidate.family is slow] == [slow.plain]


def test_where_nothing_meets_a_budget_the_nearest_is_the_finalist():
    rng, families = random.Random(1), [family_of("torch"), family_of("ort")]
    costs = dict.fromkeys(families[0].candidates.values(), 50)
    costs |= dict.fromkeys(families[1].candidates.values(), 10)
    standings = search(families, costs, rng, budgets={"latency": 1})
    assert not standings.eligible
    assert finalists(standings)[0].family is families[1]


@pytest.mark.parametrize(("smooth", "expected"), [(True, "int8"), (False, None)])
def test_few_samples_are_worth_an_early_try_only_where_scores_are_smooth(smooth, expected):
    families = [family_of("torch"), family_of("ort"), family_of("ort", Variant("int8", first=True))]
    run = Synthetic()
    run.cell(families[0].plain.target.label, [10])
    evidence = Evidence(8, 32, 0.01, smooth)
    standings = Standings(
        families, unranked(run.records), None, Goal(objective="latency"), evidence
    )
    assert next_candidates(standings)[0].family.variant.precision == expected


def real_families(cores, fast_cores, gpu):
    """The runtimes' own search spaces, for a model of pictures on such a machine."""
    names = ["torch-cpu", "ort-cpu", "openvino-cpu", *["torch-cuda", "ort-cuda"] * gpu]
    matrix = load_matrix({"models": ["resnet50"], "targets": names})
    facts = {"cores": cores, "performance_cores": fast_cores, "device_precisions": ["fp32", "int8"]}
    probed = [unprobed(target).replace(**facts) for target in matrix.targets]
    model = Mock(spec=["label", "spec", "shapes", "description", "original"], label="resnet50")
    model.spec, model.original = matrix.models[0], None
    model.shapes = Mock(own_batch=None, inputs=[Mock(axes=["batch", 3, 224, 224])])
    model.description = Mock(plan={}, precision="fp32", size_bytes=10**8)
    machine = Mock(usable_cpus=cores if fast_cores else 2 * cores)
    families = families_of(matrix, model, Survey(machine, probed), "latency")
    for family in families:
        family.candidates = {
            choices: candidate
            for choices, candidate in family.candidates.items()
            if not why_unsupported(model.spec, candidate.target, matrix.settings)
        }
    return [family for family in families if not family.fallback_for]  # no quality is lost here


def machine_costs(families, defaults, cores, fast_cores, rng):
    """Work that is shared among threads, each of which costs time to keep in step."""
    best_count = cores ** rng.uniform(0.3, 1)
    base, factors, costs = {}, {}, {}
    for family in families:
        target = family.plain.target
        place = target.runtime, target.device
        base.setdefault(place, rng.uniform(10, 14) / (1 if target.on_cpu else rng.uniform(1, 6)))
        gain = rng.uniform(0.8, family.variant.gain) if family.is_lossy else 1
        for choices, candidate in family.candidates.items():
            cost = base[place] / gain
            for at, choice in enumerate(choices):
                variant = family.settings[at][choice]
                if choice and not variant.threads:
                    cost *= factors.setdefault(
                        (place, at, choice), rng.uniform(1 / variant.gain, 1.3)
                    )
            if target.on_cpu:
                count = candidate.target.threads or defaults[target.runtime] or cores
                cost *= 1 + best_count / min(count, cores) + count / best_count
                cost *= 1.4 if count > (fast_cores or count) else 1  # all wait for the slow cores
            costs[candidate] = cost * (1 if target.on_cpu else 3)
    return costs


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize(("cores", "fast_cores"), [(8, None), (14, 6), (64, None)])
def test_on_a_large_machine_a_third_of_the_cost_comes_within_5_percent(cores, fast_cores, gpu):
    families, shares = real_families(cores, fast_cores, gpu), []
    # ONNX Runtime does not tell its threads. OpenVINO takes the fast cores, or one socket.
    defaults = {"torch": cores, "ort": None, "openvino": fast_cores or min(cores, 32)}
    for rng in map(random.Random, range(8)):
        costs = machine_costs(families, defaults, cores, fast_cores, rng)
        standings = search(families, costs, rng, budgets={"error": 0.1}, threads=defaults)
        assert costs[finalists(standings)[0]] <= 1.05 * min(costs.values())
        # The exhaustive search gets a single trial of each candidate.
        shares.append(sum(len(cell.trials) for cell in standings.cells.values()) / len(costs))
    assert fmean(shares) <= 1 / 3
    assert max(shares) <= 1 / 2
