"""What a run tells its caller. The library prints and logs nothing itself."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events."""

    def as_dict(self) -> dict[str, Any]:
        """The event as in `metrics.jsonl`: its name in lower case, then its fields and metrics."""
        fields = {k: str(v) if isinstance(v, Path) else v for k, v in asdict(self).items()}
        metrics: Any = fields.pop("metrics", {})
        return {"event": type(self).__name__.lower(), **fields, **metrics}


Emit = Callable[[Event], None]
# Emits an event once it is in `metrics.jsonl`.
Record = Callable[[Event], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class Progress(Event):
    """A stage has done `done` of its `total` units; `total` is None where it is not known.

    `tokens` are those that it has written in this run.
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

    `cause` has the form `reason` or `reason: details`. Only the details may quote a record.
    """

    cause: str
    count: int
    places: tuple[str, ...]

    @property
    def reason(self) -> str:
        """The cause without its details, for logs and reports."""
        # The colon may be inside brackets, as in "an unknown shape (columns: a, b)".
        return re.split(r":| \([^()]*:", self.cause, maxsplit=1)[0]


@dataclass(frozen=True, kw_only=True)
class Census:
    """What the data holds. Replies that the target has yet to write are not in the token counts.

    `files` has the records of each file that was read, and `passed_over` the reason for each file,
    or part of one, that was not. `ignored_keys` are those of records that nothing was taken from.
    `prompt_tokens` are those of the first prompts of the conversations `to_regenerate`.
    """

    records: int
    samples: int
    tokens: int
    trained_tokens: int
    to_regenerate: int
    held_out: int
    cut: int
    skipped: tuple[Skipped, ...]
    files: tuple[tuple[str, int], ...] = ()
    passed_over: tuple[tuple[str, str], ...] = ()
    ignored_keys: tuple[str, ...] = ()
    prompt_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Estimates of a whole job on cards of the kind `gpu`, or on the CPU, and what they rest on.

    `tokens` are an epoch's, with the `reply_tokens` of regeneration. `disk` by content, `memory`
    by device and a card's `capacity` are in GiB. `seconds` is by stage, and empty without a basis.
    Then `proportions` has each long stage's rough share of the time, unless it is in minutes.
    """

    gpu: str | None
    capacity: float | None
    precision: str
    tokens: int
    reply_tokens: int
    steps: int | None
    step_tokens: int
    disk: dict[str, float]
    memory: dict[str, float]
    seconds: dict[str, float]
    basis: tuple[str, ...]
    proportions: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BreakEven:
    """The acceptance length above which `draft_tokens` speed up a server at this `concurrency`."""

    concurrency: int
    draft_tokens: int
    acceptance_length: float


@dataclass(frozen=True, kw_only=True)
class Checked(Event):
    """The data and the target's configuration have been read.

    `example` is one sample as runs of (text, whether it is trained); `memory` is the plan in GiB,
    by part. `runtimes` says of each whether it can serve this drafter for this target, and why not.
    `server_command` starts a server that `target.server` can name. `target_mode` foresees whether
    the target packs, is compiled and is captured, and why not.
    """

    census: Census
    example: tuple[tuple[str, bool], ...]
    memory: dict[str, float]
    cost: Cost | None = None
    runtimes: dict[str, str] = field(default_factory=dict)
    server_command: str | None = None
    target_mode: str = ""
    break_even: tuple[BreakEven, ...] = ()
    break_even_basis: str = ""


@dataclass(frozen=True, kw_only=True)
class Generated(Event):
    """The target's replies are complete. `written` and `tokens` count this run's share.

    `cut` counts the conversations that a limit has cut short.
    """

    replies: Path
    conversations: int
    written: int
    tokens: int
    failed: int
    cut: int = 0


@dataclass(frozen=True, kw_only=True)
class Planned(Event):
    """The shape of training, with every default that follows from the target and the data.

    On a stream of samples, `samples` is 0, and `steps` is None unless it is set. With
    `train.minutes`, `steps` is a first estimate, and each `Stepped` has the latest.
    `target_mode` says whether the target packs, is compiled and is captured, and why not.
    `cut` is the share of the samples that a limit has cut short, except on a stream.
    `curriculum` is the share of the steps, from the first, with twice the `anchors` in blocks of
    half the size. If it `distills`, the labels are the target's distribution.
    """

    steps: int | None
    first_step: int
    samples: int
    row_length: int
    rows_per_step: int
    anchors: int
    lr: float
    parameters: int
    graphs: str
    target_mode: str = ""
    sliding_window: int | None = None
    cut: float | None = None
    curriculum: float = 0
    distills: bool = False
    weight_decay: float = 0


@dataclass(frozen=True, kw_only=True)
class Stepped(Event):
    """One update is done. Steps count from 1.

    `loss` is the weighted mean cross-entropy, and `acceptance` is 1 + the mean number of leading
    slots that the drafter got right on the step's own blocks. A step that is not `applied` had a
    non-finite gradient and changed nothing. `metrics` has any others that the variant reports.
    The blocks of a `halved` step have half the size, by `train.curriculum`.
    """

    step: int
    steps: int | None
    loss: float
    acceptance: float
    lr: float
    grad_norm: float
    tokens: int
    seconds: float
    applied: bool
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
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

    A first drafter is `improved`. Any other is if, on the same prompts, it beat the last improved
    one or, before there is one, the drafter that its run began with.
    """

    step: int
    drafter: Path
    improved: bool


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """An acceptance length over so many `passes`, with its 95% interval if two prompts gave any."""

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


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Another drafter on the same prompts, whose `role` is origin, best export or compared.

    `difference` is the measured drafter's acceptance length less this one's, with its 95% interval.
    It was read from `folder`, which for an origin is the run's own copy. `trained_on` counts the
    prompts that a compared one is known to have been trained on.
    """

    drafter: str
    folder: str
    role: str
    block_size: int
    acceptance: Acceptance
    difference: float
    low: float | None
    high: float | None
    trained_on: int = 0
    acceptance_by_position: tuple[float, ...] = ()
    by_concurrency: tuple[ExpectedSpeedup, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PromptResult:
    """One prompt's tokens and its reply's. `others` has each comparison's acceptance length."""

    source: str
    prompt_tokens: int
    reply_tokens: int
    passes: int
    acceptance_length: float
    others: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Evaluated(Event):
    """An exported drafter was measured by speculative decoding, beside plain decoding.

    `acceptance_length` is the tokens gained per verification, the target's own included.
    `acceptance_by_position[k]` is the share of verifications that accepted proposal k + 1.
    `local_speedup` and `best_block_size` are by our own decoding loop, and are no serving figures.
    A best block size of 1 says that plain decoding is the fastest.
    `identical` is the share of outputs that equal plain decoding's; None if they were sampled.
    If they were, `drafting` says how the drafter picked its tokens: greedy or probabilistic.
    A run's last result has the `cut` of its `Planned`.
    `step` is that of the export, in a run. `trained_on` counts the prompts that it is known to
    have been trained on. With taps from a server nothing is timed.

    A command's last result also has the fields from `verdict` on: `seconds` by stage, the
    `serving` commands by runtime, and the page in `report`, if one was written. If another
    drafter is to be served in this one's place, `serve_instead` names it, as do the commands.
    """

    target: str
    drafter: Path
    block_size: int
    prompts: int
    acceptance_length: float
    acceptance_by_position: tuple[float, ...]
    acceptance: Acceptance
    acceptance_by_context: dict[str, Acceptance]
    acceptance_by_source: dict[str, Acceptance]
    best_block_size: int | None
    local_speedup: float | None
    identical: float | None
    device: str
    local_speedup_range: tuple[float, float] | None = None
    method: str = "speculative decoding"
    step: int | None = None
    trained_on: int = 0
    comparisons: tuple[Comparison, ...] = ()
    by_prompt: tuple[PromptResult, ...] = ()
    verdict: str = ""
    next_step: str = ""
    notices: tuple[str, ...] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    serving: dict[str, str] = field(default_factory=dict)
    report: Path | None = None
    drafting: str | None = None
    cut: float | None = None
    serve_instead: str | None = None
    by_concurrency: tuple[ExpectedSpeedup, ...] = ()
    by_concurrency_basis: str = ""
    skipped: tuple[Skipped, ...] = ()

    @property
    def serving_block_size(self) -> int:
        """The fastest, or else the one that was measured."""
        return size if (size := self.best_block_size or 1) > 1 else self.block_size

    @property
    def speedup_is_reliable(self) -> bool:
        """Whether `local_speedup` has a range, and one narrow enough for it to mean something."""
        low, high = self.local_speedup_range or (0, 1)
        return high <= 1.5 * low


@dataclass(frozen=True, kw_only=True)
class Load(Event):
    """One server was measured in a steady state, with `concurrency` requests open at one time.

    `setting` names the server. With `bench.launch`, `candidate` says which of its servers it is.
    `requests` and `tokens` are those of the measured window, which lasted `seconds`.
    The latencies are a whole reply's seconds: the median, and the 95th percentile.
    `time_to_first_token` and `time_per_output_token` are medians in seconds, if the server streams.
    `acceptance_length` is by the server's own metrics, and None if they count no drafts.
    `cached_share` is the share of prompt tokens that hit the prefix cache, if the server says.
    `client_busy` is the share of the window that our own client spent computing.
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
        """By concurrency: the server's tokens a second over the baseline's."""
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
