"""The plan by concurrency in words and as a table, for the summary, the report and the card."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from asyncdflash.events import Comparison, Evaluated, ExpectedSpeedup
from asyncdflash.serve.runtimes import LLAMA_CPP, SGLANG

# SGLang has no schedule, so by default its draft tokens are those for this many requests.
BUSY_CONCURRENCY = 64
# A smaller expected speed-up is within the estimate's error, and is no reason to serve a drafter.
_CLEAR_SPEEDUP = 1.05
# The concurrencies that a headline names.
_FEATURED = (1, 16, 64)
_COLUMNS = ("Clients", "Draft tokens", "Tokens per verification", "Speed-up")


@dataclass(frozen=True)
class PlanText:
    """One drafter's plan. It has no `rows` if its speed-up was not estimated.

    `concurrency` is `serve.concurrency`: the load that the serving commands are chosen for.
    `pays_on_cpu` says whether it sped one sequence up, if it was timed on a CPU and no
    `concurrency` is set.
    """

    rows: tuple[ExpectedSpeedup, ...] = ()
    acceptance_by_draft_tokens: tuple[float, ...] = ()
    concurrency: int | None = None
    pays_on_cpu: bool | None = None

    @classmethod
    def of(cls, drafter: Evaluated | Comparison, concurrency: int | None) -> Self:
        pays_on_cpu = None
        if isinstance(drafter, Evaluated) and _was_timed_on_cpu(drafter) and not concurrency:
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
        """The row for `concurrency`, if that is set."""
        return row_for(self.rows, self.concurrency) if self.concurrency and self.rows else None

    @property
    def does_not_pay(self) -> bool:
        """Whether the plan shows no clear gain: at the chosen load, or else at every load."""
        rows = [self.chosen] if self.chosen else self.rows
        return bool(rows) and not any(map(_clearly_pays, rows))

    @property
    def featured(self) -> list[ExpectedSpeedup]:
        """The few rows to name in a headline. The drafter pays in each of them."""
        paying = [row for row in self.rows if row.pays]
        named = [row for row in paying if row.concurrency in _FEATURED or row == self.chosen]
        return named or sorted(paying, key=lambda row: row.speedup)[-1:]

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
        best = max(self.rows, key=lambda row: row.speedup)
        if not _clearly_pays(best):
            return (
                f"No clear speed-up of a GPU server is expected: at best {best.speedup:.2f}x, at "
                f"{_clients(best.concurrency)}, which is within the estimate's error."
            )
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
                "The speed-up has not been estimated, so these commands draft few tokens. "
                "asyncdflash eval prints commands that are chosen by the drafter's acceptance."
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
        verb = "Serve" if self._command_pays(runtime) else "Try"
        return f"{verb} {drafter} with {runtime}"

    def _command_pays(self, runtime: str) -> bool:
        if runtime.startswith(LLAMA_CPP) and self.pays_on_cpu is not None:
            return self.pays_on_cpu
        if self.rows and not self.concurrency:
            # These two have no schedule, so each one's command is for a single load.
            if runtime.startswith(LLAMA_CPP):
                return _clearly_pays(row_for(self.rows, 1))
            if runtime.startswith(SGLANG):
                return _clearly_pays(row_for(self.rows, BUSY_CONCURRENCY))
        return not self.does_not_pay

    def _losing_loads(self) -> list[str]:
        busiest = list(takewhile(lambda row: not row.pays, reversed(self.rows)))
        others = [row.concurrency for row in self.rows if not row.pays and row not in busiest]
        sentences = []
        if len(others) > 1 and others == [row.concurrency for row in self.rows[: len(others)]]:
            sentences.append(f"Up to {_clients(others[-1])}, a server is faster without it.")
        elif others:
            loads = _listed([*map(str, others[:-1]), _clients(others[-1])])
            sentences.append(f"At {loads}, a server is faster without it.")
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


def row_for(rows: Sequence[ExpectedSpeedup], concurrency: int) -> ExpectedSpeedup:
    """The first row with at least so many clients, or else the last row."""
    return next((row for row in rows if row.concurrency >= concurrency), rows[-1])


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
        low, high = result.local_speedup_range or (0, 0)
        if low > 1:
            text += f"; that timing is rough, between {low:.2f}x and {high:.2f}x"
        else:
            text += "; that timing is too uncertain to rely on"
    return f"{text}."


def draft_tokens(count: int) -> str:
    return "1 draft token" if count == 1 else f"{count} draft tokens"


def _clearly_pays(row: ExpectedSpeedup) -> bool:
    return row.speedup >= _CLEAR_SPEEDUP


def _was_timed_on_cpu(result: Evaluated) -> bool:
    return result.device == "CPU" and result.local_speedup is not None


def _clients(count: int) -> str:
    return "1 client" if count == 1 else f"{count:,} clients"


def _listed(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
