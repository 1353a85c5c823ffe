"""A drafter's expected speed-up in words and as a table, for the summary and the reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from asyncdflash.events import CPU_DEVICE_NAME, Comparison, Evaluated, ExpectedSpeedup
from asyncdflash.serve.runtimes import LLAMA_CPP, SGLANG

# SGLang has no schedule, so by default its draft tokens are those for this many requests.
BUSY_CONCURRENCY = 64
# A smaller expected speed-up is within the estimate's error, and is no reason to serve a drafter.
_CLEAR_SPEEDUP = 1.05
_HEADLINE_CONCURRENCIES = (1, 16, 64)
_COLUMNS = ("Clients", "Draft tokens", "Tokens per verification", "Speed-up")


@dataclass(frozen=True)
class SpeedupText:
    """The sentences and the table that present one drafter's expected speed-up on a server.

    A drafter "pays" if a server is faster with it than without.

    Attributes:
        rows: The draft tokens and the speed-up by rising concurrency. Empty if not estimated.
        acceptance_by_draft_tokens: Item k - 1 is the acceptance length with k draft tokens.
        concurrency: `serve.concurrency`, which the serving commands are chosen for.
        pays_on_cpu: Whether the drafter sped one sequence up. None unless it was timed on a CPU
            and no `concurrency` is set.
    """

    rows: tuple[ExpectedSpeedup, ...] = ()
    acceptance_by_draft_tokens: tuple[float, ...] = ()
    concurrency: int | None = None
    pays_on_cpu: bool | None = None

    @classmethod
    def of(cls, drafter: Evaluated | Comparison, concurrency: int | None) -> Self:
        """Present the result of the evaluated drafter, or of one that it was compared with."""
        pays_on_cpu = None
        if isinstance(drafter, Evaluated) and _was_timed_on_cpu(drafter) and not concurrency:
            # A best block size of 1 means that decoding without the drafter was fastest.
            pays_on_cpu = drafter.best_block_size != 1
        return cls(
            rows=drafter.by_concurrency,
            acceptance_by_draft_tokens=drafter.acceptance_by_draft_tokens,
            concurrency=concurrency,
            pays_on_cpu=pays_on_cpu,
        )

    @classmethod
    def of_served(cls, result: Evaluated) -> Self:
        """Present the drafter that the result's commands serve, which may be one that beat it."""
        for other in result.comparisons:
            if other.folder == result.serve_instead:
                return cls.of(other, result.serve_concurrency)
        return cls.of(result, result.serve_concurrency)

    @property
    def chosen(self) -> ExpectedSpeedup | None:
        """The row for the user's `serve.concurrency`, or None if that is not set."""
        if self.concurrency and self.rows:
            return row_for_concurrency(self.rows, self.concurrency)
        return None

    @property
    def does_not_pay(self) -> bool:
        """Whether no clear speed-up is expected: at the user's concurrency, or else at any."""
        rows = [self.chosen] if self.chosen else self.rows
        return bool(rows) and not any(_clearly_pays(row) for row in rows)

    @property
    def headline_rows(self) -> list[ExpectedSpeedup]:
        """The rows with a speed-up to name: at the headline concurrencies, or else the best one."""
        paying = [row for row in self.rows if row.pays]
        usual = [
            row
            for row in paying
            if row.concurrency in _HEADLINE_CONCURRENCIES or row == self.chosen
        ]
        return usual or sorted(paying, key=lambda row: row.speedup)[-1:]

    def headline(self) -> str:
        """State the expected speed-up, and where a server is faster without the drafter."""
        if not self.rows:
            return ""
        if not self.headline_rows:
            lowest = self.rows[0].concurrency
            highest = self.rows[-1].concurrency
            loads = _clients(highest)
            if lowest != highest:
                loads = f"any load from {lowest} to {loads}"
            return f"No speed-up is expected at {loads}: a GPU server is faster without a drafter."
        best = max(self.rows, key=lambda row: row.speedup)
        if not _clearly_pays(best):
            return (
                f"No clear speed-up of a GPU server is expected: at best {best.speedup:.2f}x, at "
                f"{_clients(best.concurrency)}, which is within the estimate's error."
            )
        speedups = [
            f"{row.speedup:.2f}x at {_clients(row.concurrency)}" for row in self.headline_rows
        ]
        gains = f"Expected speed-up of a GPU server: {_join_with_and(speedups)}."
        return " ".join([gains, *self._slowdown_sentences()])

    def table(self) -> list[tuple[str, ...]]:
        """Return the column names, and then the cells for each concurrency."""
        return [_COLUMNS, *(self._table_row(row) for row in self.rows)]

    def commands_note(self) -> str:
        """Say what the user should know before running the serving commands, if anything."""
        if not self.rows:
            return (
                "The speed-up has not been estimated, so these commands draft few tokens. "
                "asyncdflash eval prints commands that are chosen by the drafter's acceptance."
            )
        if self.does_not_pay:
            at_load = f" at {_clients(self.concurrency)}" if self.concurrency else ""
            return (
                f"On a GPU server this drafter is not expected to pay{at_load}. Use a command "
                'headed "Try" only to measure it, with asyncdflash bench.'
            )
        if self.concurrency:
            return f"These commands are for {_clients(self.concurrency)} (serve.concurrency)."
        return ""

    def command_heading(self, drafter: str, title: str) -> str:
        """Head a serving command with "Serve", or with "Try" if no speed-up is expected of it.

        `title` is the command's key in `Evaluated.serving`, whose first word is the runtime.
        """
        runtime = title.split()[0]
        verb = "Serve" if self._pays_in(runtime) else "Try"
        return f"{verb} {drafter} with {title}"

    def _pays_in(self, runtime: str) -> bool:
        """Return whether this runtime's serving command is expected to give a speed-up."""
        if runtime == LLAMA_CPP and self.pays_on_cpu is not None:
            return self.pays_on_cpu
        if self.rows and not self.concurrency:
            # Only vLLM has a schedule. Each other runtime's command is for one concurrency.
            if runtime == LLAMA_CPP:
                return _clearly_pays(row_for_concurrency(self.rows, 1))
            if runtime == SGLANG:
                return _clearly_pays(row_for_concurrency(self.rows, BUSY_CONCURRENCY))
        return not self.does_not_pay

    def _slowdown_sentences(self) -> list[str]:
        """Name the concurrencies at which a server is faster without the drafter."""
        concurrencies = [row.concurrency for row in self.rows]
        losing = [row.concurrency for row in self.rows if not row.pays]
        losing_at_top = list(takewhile(lambda count: count in losing, reversed(concurrencies)))
        losing_below = [count for count in losing if count not in losing_at_top]

        sentences = []
        if len(losing_below) > 1 and losing_below == concurrencies[: len(losing_below)]:
            sentences.append(f"Up to {_clients(losing_below[-1])}, a server is faster without it.")
        elif losing_below:
            counts = [str(count) for count in losing_below[:-1]]
            loads = _join_with_and([*counts, _clients(losing_below[-1])])
            sentences.append(f"At {loads}, a server is faster without it.")
        if losing_at_top:
            lowest = min(losing_at_top)
            sentences.append(f"From {_clients(lowest)} on, a server is faster without it.")
        return sentences

    def _table_row(self, row: ExpectedSpeedup) -> tuple[str, ...]:
        """Format one concurrency's clients, draft tokens, acceptance length and speed-up."""
        lengths = dict(enumerate(self.acceptance_by_draft_tokens, start=1))
        acceptance_length = lengths.get(row.draft_tokens)
        return (
            str(row.concurrency),
            str(row.draft_tokens or "none"),
            f"{acceptance_length:.2f}" if acceptance_length else "-",
            "does not pay" if row.speedup == 1 else f"{row.speedup:.2f}x",
        )


def row_for_concurrency(rows: Sequence[ExpectedSpeedup], concurrency: int) -> ExpectedSpeedup:
    """Return the first row whose concurrency is at least this one, or else the last row."""
    return next((row for row in rows if row.concurrency >= concurrency), rows[-1])


def describe_cpu_speedup(result: Evaluated) -> str:
    """State the speed-up that was measured for one sequence on a CPU.

    The text is empty for a GPU, where the estimate for a server says more.
    """
    if not _was_timed_on_cpu(result):
        return ""
    text = (
        f"Measured on a CPU, one sequence decodes {result.local_speedup:.2f}x as fast with "
        f"{format_draft_tokens(result.block_size - 1)}"
    )
    if result.best_block_size == 1:
        text += ", and no number of them pays"
    elif result.serving_block_size != result.block_size:
        text += f", and is fastest with {result.serving_block_size - 1}"
    if not result.speedup_is_reliable:
        low, high = result.local_speedup_range or (0, 0)
        if low > 1:
            text += f"; that timing is rough, between {low:.2f}x and {high:.2f}x"
        else:
            text += "; that timing is too uncertain to rely on"
    return f"{text}."


def format_draft_tokens(count: int) -> str:
    return "1 draft token" if count == 1 else f"{count} draft tokens"


def _clearly_pays(row: ExpectedSpeedup) -> bool:
    """Return whether the expected speed-up is larger than the estimate's error."""
    return row.speedup >= _CLEAR_SPEEDUP


def _was_timed_on_cpu(result: Evaluated) -> bool:
    return result.device == CPU_DEVICE_NAME and result.local_speedup is not None


def _clients(count: int) -> str:
    return "1 client" if count == 1 else f"{count:,} clients"


def _join_with_and(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
