"""What a run tells its caller. The library prints and logs nothing itself."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

# A speed-up is reliable if the top of its range is at most this many times the bottom.
_MAX_RELIABLE_SPREAD = 1.5

# What `Evaluated.device` is for a CPU. For a GPU it is the model's name.
CPU_DEVICE_NAME = "CPU"


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events."""

    def as_dict(self) -> dict[str, Any]:
        """Return the event as in `metrics.jsonl`: its lower-case name, its fields, its metrics."""
        fields = {
            name: str(value) if isinstance(value, Path) else value
            for name, value in asdict(self).items()
        }
        metrics: Any = fields.pop("metrics", {})
        return {"event": type(self).__name__.lower(), **fields, **metrics}


# Hands an event to the caller.
Emit = Callable[[Event], None]
# Appends an event to `metrics.jsonl`, and then hands it to the caller.
Record = Callable[[Event], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class Progress(Event):
    """A stage has done `done` of its `total` units; `total` is None where it is not known.

    `tokens` counts the tokens that the stage has generated since the run began or was resumed.
    """

    stage: str
    done: int = 0
    total: int | None = None
    unit: str = ""
    tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Notice(Event):
    """Something that the user should know, and that does not stop the run.

    Reports include the `message`, so it never quotes a prompt or a reply.
    """

    message: str


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """The records that one cause made unusable, and the first few places, as `file:line`.

    `cause` has the form `reason` or `reason: details`. Only the details may quote a record, so
    logs and reports show `reason`.
    """

    cause: str
    count: int
    places: tuple[str, ...]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Census:
    """What the data holds. Replies that the target has yet to write are not in the token counts."""

    records: int
    # The samples that need no regeneration, all their tokens, and those of their replies.
    # Records that extend one another are one sample, in which their common prefix counts once.
    samples: int
    tokens: int
    trained_tokens: int
    # Conversations whose replies the target will write.
    to_regenerate: int
    # The conversations for evaluation.
    held_out: int
    # Records that are longer than `data.max_length`, and lose their end.
    cut: int
    skipped: tuple[Skipped, ...]
    # Each file that was read, with its number of records.
    files: tuple[tuple[str, int], ...] = ()
    # Each file, or part of one, that was not read, with the reason.
    passed_over: tuple[tuple[str, str], ...] = ()
    # The keys, found in records, that nothing was taken from.
    ignored_keys: tuple[str, ...] = ()
    # The tokens of the conversations `to_regenerate`, about, without their replies.
    prompt_tokens: int = 0
    # The tokens of the `samples` if each turn were read with its own prompt as it was logged, and
    # if each prefix were read only once, even a system prompt of many conversations.
    record_tokens: int = 0
    unique_tokens: int = 0
    # Each model that the logs name, with its number of records.
    models: tuple[tuple[str, int], ...] = ()
    # The usable records that have images.
    image_records: int = 0
    # The distinct images of those and of the held-out prompts, their files' size, all their tokens,
    # and the tokens of the largest.
    images: int = 0
    image_bytes: int = 0
    image_tokens: int = 0
    largest_image_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Estimates for a whole job. Sizes are in GiB."""

    # The kind of GPU and the memory of one, or None for the CPU.
    gpu: str | None
    capacity: float | None
    # The target's and, if it differs, the drafter's, as in "fp8 and bf16".
    precision: str
    # The tokens of an epoch, and how many of them regeneration has yet to write.
    tokens: int
    reply_tokens: int
    steps: int | None
    # The tokens in the rows of one optimizer step, with padding.
    step_tokens: int
    # The disk space, by what takes it.
    disk: dict[str, float]
    # The peak memory, by device.
    memory: dict[str, float]
    # The time of each stage. Empty where no measurement supports an estimate.
    seconds: dict[str, float]
    # What the estimates assume, in sentences.
    basis: tuple[str, ...]
    # If `seconds` is empty and `train.minutes` is not set: each long stage's rough share of time.
    proportions: dict[str, float] = field(default_factory=dict)
    # The tokens that the target reads in an epoch: `tokens`, less system prompts that stay cached.
    read_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class BreakEven:
    """The acceptance length above which `draft_tokens` speed up a server at this `concurrency`."""

    concurrency: int
    draft_tokens: int
    acceptance_length: float


@dataclass(frozen=True, kw_only=True)
class Checked(Event):
    """The data and the target's configuration have been read."""

    census: Census
    # One sample, as runs of (text, whether it is trained).
    example: tuple[tuple[str, bool], ...]
    # The memory plan in GiB, by part.
    memory: dict[str, float]
    cost: Cost | None = None
    # By runtime: whether it can serve this drafter for this target, and why not.
    runtimes: dict[str, str] = field(default_factory=dict)
    # The command that starts a server for `target.server`.
    server_command: str | None = None
    # Whether the target is expected to pack, compile and use CUDA graphs, and why not.
    target_mode: str = ""
    # The acceptance lengths needed for a speed-up, and a sentence on what they assume.
    break_even: tuple[BreakEven, ...] = ()
    break_even_basis: str = ""
    # Why `run` would fail: nothing can be trained, or the job does not fit.
    problems: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Generated(Event):
    """The target's replies are complete.

    `written` counts the `conversations` that were generated since the run began or was resumed, and
    `tokens` their tokens. `failed` counts those to which a server gave no reply, and `cut` those
    that were cut short. Of those, `loops` counts the ones whose reply was repeating itself.
    """

    replies: Path
    conversations: int
    written: int
    tokens: int
    failed: int
    cut: int = 0
    loops: int = 0


@dataclass(frozen=True, kw_only=True)
class Planned(Event):
    """The shape of training, with every default that follows from the target and the data."""

    # None on a stream, unless it is set. With `train.minutes`, each `Stepped` has a newer estimate.
    steps: int | None
    # The steps that were taken before the run was resumed, or 0.
    first_step: int
    # The number of samples in an epoch, or 0 on a stream.
    samples: int
    row_length: int
    rows_per_step: int
    # The blocks that are trained in each row.
    anchors: int
    # The peak learning rate.
    lr: float
    # The number of the drafter's parameters that are trained.
    parameters: int
    # How the drafter's step is compiled and captured: `runtime.graphs`, with "auto" resolved.
    graphs: str
    # Whether the target packs, is compiled and uses CUDA graphs, and why not.
    target_mode: str = ""
    sliding_window: int | None = None
    # The share of the samples that a limit has cut short. On a stream, see `Received.cut`.
    cut: float | None = None
    # The share of the steps, at the start, that train twice as many blocks of half the size.
    curriculum: float = 0
    # Whether the labels are the target's distribution, and not its tokens.
    distills: bool = False
    weight_decay: float = 0
    # The longest path that the target reads in chunks, or 0 if every sample fits a row.
    context_length: int = 0
    # The mean number of rows that each of `rows_per_step` stands for: a long sample fills several.
    group_rows: float = 1
    # Whether each model's large matmuls are in FP8 during training.
    target_fp8: bool = False
    drafter_fp8: bool = False


@dataclass(frozen=True, kw_only=True)
class Stepped(Event):
    """One optimizer step is done. Steps count from 1."""

    step: int
    steps: int | None
    # The weighted mean cross-entropy.
    loss: float
    # 1 + the mean number of leading draft tokens that were right, on the step's own blocks.
    acceptance: float
    lr: float
    grad_norm: float
    # The tokens in the step's rows, over all processes and without padding.
    tokens: int
    # The wall time since the previous step.
    seconds: float
    # False if the gradient was not finite, so that the step changed nothing.
    applied: bool
    # Any other metrics that the drafter's variant reports.
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    # Whether the blocks had half the size, by `train.curriculum`.
    halved: bool = False


@dataclass(frozen=True, kw_only=True)
class Estimated(Event):
    """The metrics of `Stepped` after `step`, on the target's replies to held-out prompts."""

    step: int
    loss: float
    acceptance: float
    metrics: dict[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Busy(Event):
    """The share of the time since the last such event that each executor spent computing."""

    step: int
    shares: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Received(Event):
    """What a stream has brought since this run began or was resumed.

    `skipped` counts samples by reason. `cut` counts the trained samples that a limit cut short.
    """

    samples: int
    held_out: int
    buffered: int
    skipped: dict[str, int]
    cut: int = 0


@dataclass(frozen=True, kw_only=True)
class Checkpointed(Event):
    """The state after `step` is safely on disk."""

    step: int
    path: Path


@dataclass(frozen=True, kw_only=True)
class Exported(Event):
    """`drafter` is a complete folder, ready to serve.

    `improved` says whether to publish it. The first drafter of a run from scratch is improved.
    Any other must beat, on the same prompts, its run's last improved export and the drafters that
    the run continues. An export from before the curriculum's blocks grew is never improved.
    """

    step: int
    drafter: Path
    improved: bool


@dataclass(frozen=True, kw_only=True)
class TargetUpdated(Event):
    """A live run's target has new weights, on which the steps after `step` train.

    `version` counts the run's updates. `folder` is None if the weights came as tensors.
    `seconds` is the time from the request until the weights were in place.
    """

    step: int
    version: int
    folder: Path | None
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Pushed(Event):
    """The running server at `url` now drafts with the weights of `drafter`.

    `pause_seconds` is how long its slowest worker took to swap them, and so decoded nothing.
    """

    drafter: Path
    url: str
    pause_seconds: float


@dataclass(frozen=True, kw_only=True)
class RolledBack(Event):
    """The proxy has put `restored` back, because the server accepted less of `drafter`'s drafts.

    The two acceptance lengths are by the server's own counters.
    """

    drafter: Path
    restored: Path
    acceptance_length: float
    restored_acceptance_length: float


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """An acceptance length, measured over `passes` verifications by the target.

    `low` and `high` are its 95% interval, or None unless two conversations had a verification.
    """

    length: float
    low: float | None
    high: float | None
    passes: int


@dataclass(frozen=True, kw_only=True)
class ExpectedSpeedup:
    """The best number of draft tokens for a server with `concurrency` open requests.

    `speedup` is its expected tokens a second over those of the same server without a drafter.
    With 0 `draft_tokens`, no number pays at that load, and `speedup` is 1.
    """

    concurrency: int
    draft_tokens: int
    speedup: float

    @property
    def pays(self) -> bool:
        """Return whether the drafter is expected to make the server faster at this load."""
        return self.draft_tokens > 0 and self.speedup > 1


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Another drafter, measured on the same prompts."""

    # The user's name for it, and the folder that it was read from, which may be the run's own copy.
    drafter: str
    folder: str
    # "origin": the drafter that the run began with. "ancestor": one that the origin descends from.
    # "best export": the run's last improved export. "compared": one of `eval.compare`.
    role: str
    block_size: int
    acceptance: Acceptance
    # The measured drafter's acceptance length minus this one's, and its 95% interval.
    difference: float
    low: float | None
    high: float | None
    # How many of the prompts a compared drafter is known to have been trained on.
    trained_on: int = 0
    # These two are as in `Evaluated`.
    acceptance_by_draft_tokens: tuple[float, ...] = ()
    by_concurrency: tuple[ExpectedSpeedup, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PromptResult:
    """The result of one prompt. `others` has each compared drafter's acceptance length on it."""

    source: str
    prompt_tokens: int
    reply_tokens: int
    # The number of verifications by the target.
    passes: int
    acceptance_length: float
    others: tuple[float, ...] = ()
    # Which reply of its conversation it asks for, from 1.
    turn: int = 1


@dataclass(frozen=True, kw_only=True)
class Evaluated(Event):
    """An exported drafter was measured by speculative decoding. docs/decoding.md says how."""

    target: str
    drafter: Path
    # The tokens of one verification: the draft tokens, and the target's own.
    block_size: int
    prompts: int
    # The tokens gained per verification, the target's own included.
    acceptance_length: float
    # Item k is the share of verifications that accepted draft token k + 1.
    acceptance_by_position: tuple[float, ...]
    acceptance: Acceptance
    # By context length in tokens, under keys such as "128-255"; and by the prompts' file.
    acceptance_by_context: dict[str, Acceptance]
    acceptance_by_source: dict[str, Acceptance]
    # By which reply of its conversation a prompt asks for, under keys such as "1" and "4-7".
    acceptance_by_turn: dict[str, Acceptance] = field(default_factory=dict)
    # The number of conversations that the `prompts` are turns of.
    conversations: int = 0
    # Item k - 1 is the acceptance length expected with only k draft tokens.
    acceptance_by_draft_tokens: tuple[float, ...] = ()
    # For each concurrency: the draft tokens of the vLLM command, and the speed-up to expect.
    by_concurrency: tuple[ExpectedSpeedup, ...] = ()
    # A sentence on the hardware and the lengths that `by_concurrency` assumes.
    by_concurrency_basis: str = ""
    # These three time one sequence in our own loop, and are no serving figures. They are None
    # with `target.server`. A best block size of 1 means that plain decoding is the fastest.
    best_block_size: int | None
    local_speedup: float | None
    local_speedup_range: tuple[float, float] | None = None
    # The share of greedy outputs that equal those of plain decoding. None if they were sampled.
    identical: float | None
    device: str
    method: str = "speculative decoding"
    # If the target sampled, how the drafter picked its tokens: "greedy" or "probabilistic".
    drafting: str | None = None
    # In a run, the step of the export that was measured.
    step: int | None = None
    # How many of the prompts the drafter is known to have been trained on.
    trained_on: int = 0
    comparisons: tuple[Comparison, ...] = ()
    by_prompt: tuple[PromptResult, ...] = ()

    # Only a command's last result has the following fields.
    verdict: str = ""
    next_step: str = ""
    notices: tuple[str, ...] = ()
    # The time that each stage took.
    seconds: dict[str, float] = field(default_factory=dict)
    # The serving commands by runtime, and the `serve.concurrency` that they were chosen for.
    serving: dict[str, str] = field(default_factory=dict)
    serve_concurrency: int | None = None
    # The folder of a better drafter, which the commands then serve in this one's place.
    serve_instead: str | None = None
    # The page, if one was written.
    report: Path | None = None
    # In a run: the records or live samples that it read, and those that it could not use.
    # The causes have their details only with `report.examples`.
    records: int = 0
    skipped: tuple[Skipped, ...] = ()
    # In a run, the share of the trained samples that a limit cut short.
    cut: float | None = None

    @property
    def serving_block_size(self) -> int:
        """Return the block size to serve one sequence with: the fastest, or else the measured one.

        It is at least 2, which is one draft token and the target's own.
        """
        if self.best_block_size is None:
            return self.block_size
        return max(2, self.best_block_size)

    @property
    def speedup_is_reliable(self) -> bool:
        """Return whether `local_speedup` has a range, and one narrow enough to mean something."""
        if not self.local_speedup_range:
            return False
        low, high = self.local_speedup_range
        return high <= _MAX_RELIABLE_SPREAD * low


@dataclass(frozen=True, kw_only=True)
class Load(Event):
    """One server was measured in a steady state, with `concurrency` requests open at one time.

    `setting` names the server. With `bench.launch`, `candidate` says which of its servers it is.
    `requests` and `tokens` are those of the measured window, which lasted `seconds`.
    The latencies are a whole reply's seconds: the median, and the 95th percentile.
    `time_to_first_token` and `time_per_output_token` are medians in seconds, if the server streams.
    `acceptance_length` is by the server's own metrics, and None if they count no drafts.
    `cached_share` is the share of prompt tokens that hit the prefix cache, if the server says.
    `client_busy` is the share of the window that our client spent computing or waiting for a CPU.
    """

    setting: str
    concurrency: int
    requests: int
    tokens: int
    tokens_per_second: float
    latency: float
    latency_p95: float
    acceptance_length: float | None
    candidate: str | None = None
    seconds: float = 0
    time_to_first_token: float | None = None
    time_to_first_token_p95: float | None = None
    time_per_output_token: float | None = None
    cached_share: float | None = None
    client_busy: float = 0


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One server of `bench`, with a load for each concurrency.

    `speedups` has each load's tokens a second over those without a drafter, if that was measured.
    `command` starts it, if `bench.launch` did.
    """

    name: str
    loads: tuple[Load, ...]
    speedups: tuple[float, ...] = ()
    command: str | None = None


@dataclass(frozen=True, kw_only=True)
class Benched(Event):
    """What `bench` measured of each server, at each concurrency.

    `candidates` has every server. With `bench.launch`, `server` is that of the printed command,
    `baseline` that without a drafter, and `best` the one to serve.
    `acceptance_length` is that of `server` over all its loads. `evaluated_length` is that of our
    own report on the drafter, if there is one, cut to the block that the server uses.
    `report` is the page that the result was added to.
    """

    prompts: int
    server: tuple[Load, ...]
    baseline: tuple[Load, ...]
    acceptance_length: float | None
    evaluated_length: float | None
    notices: tuple[str, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    best: Candidate | None = None
    verdict: str = ""
    report: Path | None = None

    @property
    def speedups(self) -> dict[int, float]:
        """Return, by concurrency, the server's tokens a second over the baseline's."""
        return {
            drafted.concurrency: drafted.tokens_per_second / plain.tokens_per_second
            for drafted, plain in zip(self.server, self.baseline, strict=False)
        }


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that `doctor` tried on one device."""

    device: str
    trial: str
    works: bool
    detail: str
