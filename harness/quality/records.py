"""What is stored about a cell's outputs and scores, and the quality that is computed from it."""

from typing import Literal, NamedTuple

from harness.datamodel import DataModel, Interval

VerdictName = Literal["kept", "lost", "unproven"]

# The largest relative L2 error that a correct runtime shows at each precision. Each lies above the
# errors measured on real weights, which docs/models.md lists.
TOLERANCES = {
    "fp32": 1e-3,  # measured: 1.4e-6, and 3e-5 on a seeded inception_v3
    "tf32": 1e-2,  # not measured: it has fp16's ten bits, and sums in fp32
    "fp16": 2e-2,  # measured: 1.8e-3 on a CPU, which sums in fp32 where a GPU may not
    "bf16": 1e-1,  # measured: 1.5e-2
    "int8": 4e-1,  # measured: 0.32
    "int4": 6e-1,
}
BITS = {"int4": 4, "int8": 8, "fp16": 16, "bf16": 16, "tf32": 19, "fp32": 32, "fp64": 64}
WER = "wer"  # a sample scores 1 less its rate
PERPLEXITY_RISE = "perplexity_rise"  # exp(KL) - 1; a sample scores 1 less its KL divergence
LOWER_IS_BETTER = (WER, PERPLEXITY_RISE)


class Check(DataModel, frozen=True):
    """A trial's outputs against the reference: the worst of all outputs and groups."""

    error: float | None = None  # relative L2; None where unchecked or not comparable
    cosine: float | None = None
    top1_agreement: float | None = None
    tolerance: float | None = None  # None where quality judges every output in its place
    unscored_error: float | None = None  # of the other outputs, where quality judges some
    mismatch: str | None = None  # what is wrong, in one line
    unread_mismatch: str | None = None  # the same, of an output that the task does not read
    unchecked: str | None = None  # why the reference proves nothing, of all outputs or of some
    remedy: str | None = None  # for that, where it is not better inputs
    rows: int | None = None  # how many of the user's rows were checked
    worst_batch_error: float | None = None  # among those


class SampleScores(DataModel, frozen=True):
    """Each list has an entry for each distinct sample."""

    identity: str  # equal where two cells scored the same samples in the same order
    score: list[float]  # at most 1
    reference: list[float]
    changed: list[float]  # 1 where its answer differs from the reference's
    length: list[float] = []  # its tokens, words or pixels; empty where all are equal
    frequency: list[float] = []  # how many rows it stands for; empty where all are equal


class ClassRecall(DataModel, frozen=True):
    """The share of one class that a cell finds, and that the reference finds."""

    name: str
    samples: float  # in which it occurs; those that hold little of it count for less
    recall: float
    reference_recall: float


class Classes(DataModel, frozen=True):
    count: int = 0  # that occur in the samples
    recalls: list[ClassRecall] = []  # of those with enough samples to prove anything


class Scores(DataModel, frozen=True):
    """A cell's answers on the model's data. The sums are over samples that score at most 1."""

    metric: str
    samples: int
    distinct: int | None = None  # a repeated sample is no further evidence
    reference: float
    lost: float  # where it scored below the reference
    gained: float
    changed: float

    # Release 0.2 stored none of the rest.
    by_sample: SampleScores | None = None
    task: str | None = None
    scores: dict[str, float] = {}  # all of the task's, by name
    reference_scores: dict[str, float] = {}
    binary: bool = False  # each answer is right or wrong
    pooled: bool = False  # the metric is no mean, and `by_sample` holds its jackknife pseudo-values
    also_bounded: "Scores | None" = None  # a second metric that `max_drop` holds for
    custom: bool = False  # the metric is the user's own function
    worst_sample: str | None = None  # where it stands in the data
    chance: float | None = None  # the reference's score, were the labels shuffled
    by_label: Classes = Classes()
    by_answer: Classes = Classes()  # with the reference's answers in place of labels

    @property
    def has_labels(self) -> bool:
        return self.custom or self.metric not in ("agreement", "cosine", PERPLEXITY_RISE)


class Loss(DataModel, frozen=True):
    """What `max_drop` bounds: the drop or, where the labels prove nothing, the share changed."""

    metric: str
    value: float
    worse: float  # the part of it that was lost, before what was gained is set against it
    samples: int  # distinct ones
    binary: bool
    alpha: float  # the chance that the truth lies above an interval, and likewise below
    interval: Interval | None  # None where the journal holds too little to give one
    # For smooth scores: the narrower one that holds if unseen samples are like those seen.
    interval_if_alike: Interval | None = None


class ClassLoss(ClassRecall, frozen=True):
    least_drop: float  # in its recall, as proven


class Quality(DataModel, frozen=True):
    """A cell's quality on the model's data. Scores and drops are fractions."""

    samples: int
    task: str | None = None  # release 0.2 knew of none
    metric: str  # the task's, or the name of the user's function
    scores: dict[str, float] = {}  # by name, with `metric` among them
    reference_scores: dict[str, float] = {}
    score: float
    reference_score: float
    drop: float
    drop_interval: Interval  # 95%, paired
    changed: float  # the share of answers that differ from the reference's
    worse: float  # the share that was lost, before what was gained is set against it

    verdict: VerdictName = "unproven"
    reason: str = ""
    labels_fit: bool = True  # not so where the reference does hardly better than chance
    loss: Loss | None = None
    worst_class: ClassLoss | None = None  # the one with the largest proven drop
    worst_sample: str | None = None  # for smooth scores, with its drop
    worst_sample_drop: float | None = None
    unscored_error: float | None = None  # of the outputs that the metric does not read


class Verdict(NamedTuple):
    name: VerdictName
    reason: str


def lower_precision_of(asked: str, ran: str | None, own: str) -> str | None:
    """Return a cell's precision, as asked for or as it ran, if that is below the model's own."""
    return next((name for name in (asked, ran) if name and BITS.get(name, 64) < BITS[own]), None)
