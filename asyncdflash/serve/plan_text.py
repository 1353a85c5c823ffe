"""The plan by concurrency in words and as a table, for the summary, the report and the card."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from asyncdflash.events import Comparison, Evaluated, ExpectedSpeedup
from asyncdflash.serve.runtimes import LLAMA_CPP

# The concurrencies that a headline names.
_FEATURED = (1, 16, 64)
_COLUMNS = ("Clients", "Draft tokens", "Tokens per verification", "Speed-up")


@dataclass(frozen=True)
class PlanText:
    """One drafter's plan. It has no `rows` if its speed-up was not estimated.

    `concurrency` is `serve.concurrency`: the load that the serving commands are chosen for.
    `pays_on_cpu` says whether it sped one sequence up, and is None unless it was timed on a CPU.
    """

    rows: tuple[ExpectedSpeedup, ...] = ()
    acceptance_by_draft_tokens: tuple[float, ...] = ()
    concurrency: int | None = None
    pays_on_cpu: bool | None = None

    @classmethod
    def of(cls, drafter: Evaluated | Comparison, concurrency: int | None) -> Self:
        pays_on_cpu = None
        if isinstance(drafter, Evaluated) and _was_timed_on_cpu(drafter):
            pays_on_cpu = drafter.best_block_size != 1
        lengths = drafter.acceptance_by_draft_tokens
        return cls(drafter.by_concurrency, lengths, concurrency, pays_on_cpu)

    @classmethod
    def of_served(cls, result: Evaluated) -> Self:
        """The plan of the drafter that the result's commands serve."""
        others = (other for other in result.comparisons if other.folder == result.serve_instead)
        return cls.of(next(others, result), result.serve_concurrency)

    @property
    def chosen(self) -> ExpectedSpeedup | None:
        """The first row with at least `concurrency` clients, or else the last row."""
        if self.concurrency is None or not self.rows:
            return None
        enough = (row for row in self.rows if row.concurrency >= self.concurrency)
        return next(enough, self.rows[-1])

    @property
    def does_not_pay(self) -> bool:
        """Whether the plan says to use no drafter: at the chosen load, or else at every load."""
        rows = [self.chosen] if self.chosen else self.rows
        return bool(rows) and not any(row.pays for row in rows)

    @property
    def featured(self) -> list[ExpectedSpeedup]:
        """The few rows to name in a headline. The drafter pays in each of them."""
        paying = [row for row in self.rows if row.pays]
        named = [row for row in paying if row.concurrency in _FEATURED or row == self.chosen]
        return named or paying[:1]

    def headline(self) -> str:
        """The expected speed-up, and the loads at which a server is better without the drafter."""
        if not self.rows:
            return ""
        if not self.featured:
            first, last = self.rows[0].concurrency, self.rows[-1].concurrency
            loads = (
                _clients(last) if first == last else f"any load from {first} to {_clients(last)}"
            )
            return f"No speed-up is expected at {loads}: a GPU server is faster without a drafter."
        figures = [f"{row.speedup:.2f}x at {_clients(row.concurrency)}" for row in self.featured]
        gains = f"Expected speed-up of a GPU server: {_listed(figures)}."
        return " ".join([gains, *self._losing_loads()])

    def table(self) -> list[tuple[str, ...]]:
        """The column names, and then the cells of each row."""
        return [_COLUMNS, *map(self._cells, self.rows)]

    def commands_note(self) -> str:
        """What to know before running the serving commands. It may be empty."""
        if not self.rows:
            return (
                "The speed-up has not been estimated, and too many draft tokens slow a busy "
                "server down. Measure yours with asyncdflash bench."
            )
        if self.does_not_pay:
            load = f" at {_clients(self.concurrency)}" if self.concurrency else ""
            return (
                f"On a GPU server this drafter is not expected to pay{load}. Use a command "
                'headed "Try" only to measure it, with asyncdflash bench.'
            )
        if self.concurrency:
            return f"These commands are for {_clients(self.concurrency)} (serve.concurrency)."
        return ""

    def command_heading(self, drafter: str, runtime: str) -> str:
        """`runtime` is a key of `Evaluated.serving`. A command that does not pay is only to try."""
        pays = not self.does_not_pay
        if runtime.startswith(LLAMA_CPP) and self.pays_on_cpu is not None:
            # llama.cpp's command is for one sequence on the device that was timed.
            pays = self.pays_on_cpu
        return f"{'Serve' if pays else 'Try'} {drafter} with {runtime}"

    def _losing_loads(self) -> list[str]:
        busiest = list(takewhile(lambda row: not row.pays, reversed(self.rows)))
        others = [row for row in self.rows if not row.pays and row not in busiest]
        sentences = []
        if others:
            loads = _listed([_clients(row.concurrency) for row in others])
            sentences.append(f"It does not pay at {loads}.")
        if busiest:
            load = _clients(busiest[-1].concurrency)
            sentences.append(f"From {load} on, a server is faster without it.")
        return sentences

    def _cells(self, row: ExpectedSpeedup) -> tuple[str, ...]:
        length = dict(enumerate(self.acceptance_by_draft_tokens, 1)).get(row.draft_tokens)
        return (
            str(row.concurrency),
            str(row.draft_tokens or "none"),
            f"{length:.2f}" if length else "-",
            "does not pay" if row.speedup == 1 else f"{row.speedup:.2f}x",
        )


def speed_on_cpu(result: Evaluated) -> str:
    """The measured speed of one sequence. It is empty for a GPU, which the plan covers."""
    if not _was_timed_on_cpu(result):
        return ""
    text = (
        f"Measured on a CPU, one sequence decodes {result.local_speedup:.2f}x as fast with "
        f"{draft_tokens(result.block_size - 1)}"
    )
    if result.best_block_size == 1:
        text += ", and no number of them pays"
    elif result.serving_block_size != result.block_size:
        text += f", and is fastest with {result.serving_block_size - 1}"
    if not result.speedup_is_reliable:
        text += "; that timing is too uncertain to rely on"
    return f"{text}."


def draft_tokens(count: int) -> str:
    return "1 draft token" if count == 1 else f"{count} draft tokens"


def _was_timed_on_cpu(result: Evaluated) -> bool:
    return result.device == "CPU" and result.local_speedup is not None


def _clients(count: int) -> str:
    return "1 client" if count == 1 else f"{count:,} clients"


def _listed(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
