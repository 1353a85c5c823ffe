"""`proxy.push`: pushing each improved drafter, and judging it by the server's own acceptance."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

import anyio

from asyncdflash.benchmark.counters import DraftCounts, parse_counters
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Emit, Notice, Pushed, RolledBack
from asyncdflash.online.causes import PushFault
from asyncdflash.online.metrics import Metrics
from asyncdflash.online.server import DrafterServer, ServedDrafter
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.storage.verdicts import Trial, Verdicts

T = TypeVar("T")

_POLL_SECONDS = 0.5
# The server's drafter is asked for in every so many polls. That call passes through its engine.
_POLLS_PER_RESTART_CHECK = 10
_RETRY_SECONDS = 10.0
# How long a stop waits to take back a drafter that is on trial.
_TAKE_BACK_SECONDS = 10.0
# A pushed drafter stays unless its acceptance length is below this share of the one before it.
_MIN_SHARE_TO_STAY = 0.97


class _ServerChanged(Exception):
    """The server has restarted, or someone else has pushed, so a measurement is void."""


class Pusher:
    """Keeps the best drafter in the server. One is on trial at a time, and then the newest.

    Attributes:
        error: Why the last push or measurement failed, until the server is being measured again.
            If a winner could not be put back, it lasts until the server has a winner again.
    """

    def __init__(
        self,
        server: DrafterServer,
        run_dir: RunDir,
        trial_drafts: int,
        metrics: Metrics,
        emit: Emit,
    ) -> None:
        self.error: str | None = None
        self._lasting_error: str | None = None
        self._server = server
        self._run_dir = run_dir
        self._trial_drafts = trial_drafts
        self._metrics = metrics
        self._emit = emit
        # The drafter that waits for its trial.
        self._candidate: Path | None = None
        self._verdicts = Verdicts()
        self._instance: str | None = None

    def propose(self, drafter: Path) -> None:
        """Queue a drafter for its trial, in place of any that waits."""
        self._candidate = drafter.absolute()

    async def run(self) -> None:
        """Measure the server and try each candidate, until cancelled. A failure is a notice.

        Cancelling takes back a drafter that is on trial.
        """
        try:
            while True:
                try:
                    await self._measure_and_try()
                except _ServerChanged:
                    continue
                except (InputError, RunError) as error:
                    await self._report_and_wait(error)
        finally:
            if self._verdicts.open_trial:
                # If this fails, the next proxy does it.
                with (
                    anyio.move_on_after(_TAKE_BACK_SECONDS, shield=True),
                    suppress(_ServerChanged, InputError, RunError),
                ):
                    await self._restore_winner()

    def _report(self, error: Exception) -> None:
        self._metrics.push_failures.inc()
        if str(error) != self.error:
            self._emit(Notice(message=f"proxy.push has failed, and goes on: {error}"))
        self.error = str(error)

    async def _report_and_wait(self, error: Exception) -> None:
        self._report(error)
        await anyio.sleep(_RETRY_SECONDS)

    async def _insist(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call until the server takes it, so that a hiccup leaves no trial half done.

        A server that sleeps, as it does between the rollouts of RL, has not failed.
        """
        while True:
            try:
                return await call()
            except RunError as error:
                if error.cause is PushFault.ASLEEP:
                    await anyio.sleep(_POLL_SECONDS)
                elif error.cause is PushFault.UNREACHABLE:
                    await self._report_and_wait(error)
                else:
                    raise

    async def _measure_and_try(self) -> None:
        """Measure the served drafter, and then give the candidate, if there is one, its trial."""
        self._verdicts = await anyio.to_thread.run_sync(Verdicts.load, self._run_dir)
        served = await self._restore_winner()
        while True:
            acceptance = await self._measure(served)
            while candidate := self._candidate:
                try:
                    if candidate != self._verdicts.last_judged:
                        served, acceptance = await self._try(candidate, served, acceptance)
                except (InputError, RunError):
                    self._forget(candidate)  # It would only fail again.
                    raise
                self._forget(candidate)

    async def _restore_winner(self) -> ServedDrafter:
        """Undo a trial that was cut short, or a restart of the server. Return what it then serves.

        A drafter that someone else has chosen, by a push or by a new command line, stays.
        """
        served = await self._server.drafter()
        self._instance = served.instance
        self._lasting_error = None
        verdicts = self._verdicts
        trial = verdicts.open_trial
        try:
            if trial and served.is_pushed and served.folder == trial.drafter:
                return await self._bring_back(trial.displaced, trial.displaced_ticket)
            if verdicts.winner and not served.is_pushed and served.folder == verdicts.started_with:
                return await self._swap(await self._stage(verdicts.winner))
        except (InputError, RunError) as error:
            self._report(error)
            self._lasting_error = self.error
        return served

    def _forget(self, candidate: Path) -> None:
        """Take a drafter off the queue, unless a newer one has taken its place."""
        if self._candidate == candidate:
            self._candidate = None

    async def _record(self, **changes: Path | Trial | None) -> None:
        """Change fields of the verdicts, and store them."""
        self._verdicts = self._verdicts.model_copy(update=changes)
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._verdicts.save, self._run_dir)

    async def _try(
        self, candidate: Path, old: ServedDrafter, old_acceptance: float
    ) -> tuple[ServedDrafter, float]:
        """Push a drafter, and keep it or roll it back. Return the winner, with its acceptance."""
        trial = Trial(drafter=candidate, displaced=old.folder, displaced_ticket=old.ticket)
        await self._record(open_trial=trial)
        new = await self._swap(await self._stage(candidate))
        new_acceptance = await self._measure(new)
        if new_acceptance < _MIN_SHARE_TO_STAY * old_acceptance:
            # The traffic may only have become harder, so the old drafter is measured again.
            old = await self._bring_back(old.folder, old.ticket)
            old_acceptance = await self._measure(old)
            if new_acceptance < _MIN_SHARE_TO_STAY * old_acceptance:
                await self._record(open_trial=None, last_judged=candidate)
                rolled_back = RolledBack(
                    drafter=candidate,
                    restored=old.folder,
                    acceptance_length=new_acceptance,
                    restored_acceptance_length=old_acceptance,
                )
                self._emit(rolled_back)
                return old, old_acceptance
            new = await self._bring_back(new.folder, new.ticket)
        await self._record(
            open_trial=None, last_judged=candidate, winner=candidate, started_with=new.started_with
        )
        self._lasting_error = None
        return new, new_acceptance

    async def _bring_back(self, folder: Path, ticket: str) -> ServedDrafter:
        """Swap the server's previous drafter in again, from its memory or else from `folder`."""
        try:
            return await self._swap(ticket)
        except RunError:  # Another's push, even a refused one, takes the place of that copy.
            return await self._swap(await self._stage(folder))

    async def _stage(self, folder: Path) -> str:
        return await self._insist(partial(self._server.stage, folder))

    async def _swap(self, ticket: str) -> ServedDrafter:
        """Swap a drafter in, and return it as the server describes it."""

        async def attempt() -> Pushed:
            if (await self._server.drafter()).instance != self._instance:
                raise _ServerChanged
            return await self._server.swap(ticket)

        self._emit(await self._insist(attempt))
        return await self._insist(self._server.drafter)

    async def _measure(self, served: ServedDrafter) -> float:
        """Wait for a trial's worth of drafts by `served`, and return their acceptance length."""
        first = await self._insist(self._draft_counts)
        for poll in count(1):
            await anyio.sleep(_POLL_SECONDS)
            last = await self._insist(self._draft_counts)
            self.error = self._lasting_error
            drafts = last.verifications - first.verifications
            is_enough = drafts >= self._trial_drafts
            is_check_due = is_enough or poll % _POLLS_PER_RESTART_CHECK == 0
            if is_check_due and await self._insist(self._server.drafter) != served:
                raise _ServerChanged
            if is_enough:
                break
        acceptance = 1 + (last.accepted - first.accepted) / drafts
        self._metrics.server_acceptance.set(acceptance)
        return acceptance

    async def _draft_counts(self) -> DraftCounts:
        """Return the server's counts of drafts since it started."""
        page = await self._server.fetch("/metrics")
        if page.is_server_error:
            message = f"{self._server.url}/metrics answers {page.status}"
            raise RunError(message, cause=PushFault.UNREACHABLE)
        counters = parse_counters(page.text)
        if "spec_decode_num_drafts" not in counters:
            raise RunError(
                f"{self._server.url}/metrics counts no drafts, so a push could not be judged; "
                "start the server without --disable-log-stats",
                cause=PushFault.NO_METRICS,
            )
        return DraftCounts.from_counters(counters)
