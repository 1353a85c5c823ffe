"""What the target has to write: the replies of a corpus, or prompts of its own."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.data.chat.limits import (
    CUT_BY_REPLY_LIMIT,
    CUT_BY_SAMPLE_LIMIT,
    MAX_CUT_SHARE,
    Limits,
    long_limits,
    short_limits,
)
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.journal import Journal, prompt_journal
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.engine.request import Request
from asyncdflash.engine.sizing import MEAN_CONTEXT_SHARE
from asyncdflash.events import Progress

_MAX_SELF_PROMPT_TOKENS = 256


class Failure(NamedTuple):
    """Why a server gave a conversation no reply. Failures are counted by it, so it quotes nothing.

    `status` is the HTTP status, if an error status was the cause.
    """

    cause: str
    status: int | None = None

    def __str__(self) -> str:
        return f"status {self.status}" if self.status else str(self.cause)


@dataclass(kw_only=True)
class Work:
    """A set of dialogues for the target to finish, and the tally of how that is going.

    A dialogue is known by its index into `ids`, and is stored in the journal under that id.

    Attributes:
        journal: Where finished dialogues are appended.
        make_dialogue: Builds the dialogue with this index.
        make_record: Turns a finished dialogue into its line of the journal.
        unit: What is being written, "replies" or "prompts". It also goes into each seed.
        mean_length: An estimate of a running request's tokens, or 0.
        raisable_limits: The causes of a cut that a second pass with longer limits would remove.
        done_count: The dialogues that are in the journal or have failed, for the progress bar.
        written_count: The dialogues that this pass has added to the journal.
        token_count: The tokens that the target generated for those.
        cut_count: The dialogues in the journal that one of `raisable_limits` has cut short.
        failures: The dialogues for which a server gave no reply.
    """

    journal: Journal
    ids: np.ndarray
    make_dialogue: Callable[[int], Dialogue]
    make_record: Callable[[Dialogue], dict[str, Any]]
    unit: str
    limits: Limits
    temperature: float | None
    stop_ids: tuple[int, ...]
    seed: int
    mean_length: int = 0
    raisable_limits: tuple[str, ...] = ()
    done_count: int = 0
    written_count: int = 0
    token_count: int = 0
    cut_count: int = 0
    failures: Counter[Failure] = field(default_factory=Counter)

    @property
    def needs_longer_limits(self) -> bool:
        """Whether so many dialogues were cut short that the length limits must be raised."""
        return self.cut_count > MAX_CUT_SHARE * len(self.ids)

    def ids_cut_by(self, causes: tuple[str, ...]) -> set[int]:
        """Return which of `ids` were cut short by one of these causes."""
        cut_by_id = self.journal.cut_by_id
        cut_ids = {record_id for record_id, cause in cut_by_id.items() if cause in causes}
        return cut_ids.intersection(self.ids.tolist())

    def next_request(self, index: int, dialogue: Dialogue) -> Request:
        """Return the request for the dialogue's next reply.

        Its seed depends only on the run's seed, the dialogue's id and the turn, so the reply is
        the same whichever device or process writes it.
        """
        turn = dialogue.turn_count
        seed = short_hash(f"{self.seed} {self.unit} {self.ids[index]} {turn}".encode())
        max_new_tokens = min(self.limits.reply, dialogue.reply_room)
        keeps_cache = not dialogue.is_last_turn
        prompt = dialogue.prompt or []
        return Request(prompt, max_new_tokens, self.stop_ids, seed, keeps_cache, stops_at_loop=True)

    def save(self, finished: dict[int, Dialogue]) -> None:
        """Append finished dialogues, given by their index, to the journal, and tally them."""
        self.journal.append(
            (int(self.ids[index]), self.make_record(dialogue))
            for index, dialogue in finished.items()
        )
        for dialogue in finished.values():
            self.written_count += 1
            self.token_count += dialogue.written_tokens
            if dialogue.cut_by in self.raisable_limits:
                self.cut_count += 1

    def advance(self, count: int) -> Progress:
        """Count this many more dialogues as done, and return the event that reports it."""
        self.done_count += count
        return Progress(
            stage="generate",
            unit=self.unit,
            done=self.done_count,
            total=len(self.ids),
            tokens=self.token_count,
        )


def replies_work(settings: Settings, corpus: Corpus, journal: Journal, *, is_long: bool) -> Work:
    """Return the work of regenerating the corpus's replies.

    `is_long` selects the raised length limits, for when the initial ones cut too many replies.
    """
    max_length = corpus.chat.max_length
    limits_for = partial(long_limits if is_long else short_limits, settings, max_length)
    longest = corpus.raised_limits(settings)
    limits = longest if is_long else limits_for(corpus.longest_prompt)
    # A few long prompts raise the limit on a sample, but hardly the mean length.
    _, prompt_lengths, _ = corpus.known_lengths()
    mean_length = max(MEAN_CONTEXT_SHARE * limits_for().sample, prompt_lengths.mean())
    raisable_limits = []
    if limits.reply < longest.reply:
        raisable_limits.append(CUT_BY_REPLY_LIMIT)
    if limits.sample < longest.sample:
        raisable_limits.append(CUT_BY_SAMPLE_LIMIT)

    def make_record(dialogue: Dialogue) -> dict[str, Any]:
        # By this mark, a resumed run knows that the limits have risen.
        return dialogue.record() | {"long": True} if is_long else dialogue.record()

    return Work(
        journal=journal,
        ids=corpus.pending_ids,
        make_dialogue=partial(corpus.dialogue, max_length=limits.sample),
        make_record=make_record,
        unit="replies",
        limits=limits,
        temperature=settings.generate.temperature,
        stop_ids=corpus.chat.vocabulary.end_ids,
        seed=settings.train.seed,
        mean_length=int(mean_length),
        raisable_limits=tuple(raisable_limits),
    )


def self_prompts_work(settings: Settings, corpus: Corpus) -> Work:
    """Return the work of having the target invent the prompts of `data.self_prompts`.

    The method is Magpie (Xu et al., 2024): the target continues the tokens that open a user's turn.
    """
    chat = corpus.chat
    user_start_ids, stop_ids = chat.user_turn_start()
    opening = Sample.from_tokens(user_start_ids, [0] * len(user_start_ids))
    # Half of a sample's room is left for the reply to the prompt.
    half_room = (chat.max_length - len(user_start_ids)) // 2
    limits = Limits(
        reply=max(1, min(_MAX_SELF_PROMPT_TOKENS, half_room)),
        sample=len(user_start_ids) + _MAX_SELF_PROMPT_TOKENS,
    )

    def make_record(dialogue: Dialogue) -> dict[str, Any]:
        prompt_ids = takewhile(lambda token: token not in stop_ids, dialogue.last_reply)
        return {"prompt": chat.decode(list(prompt_ids)).strip()}

    return Work(
        journal=prompt_journal(settings, chat),
        ids=np.arange(settings.data.self_prompts),
        make_dialogue=lambda _: Dialogue(chat, opening),
        make_record=make_record,
        unit="prompts",
        limits=limits,
        temperature=1.0,  # All start from the same tokens, so only sampling tells them apart.
        stop_ids=stop_ids,
        seed=settings.train.seed + corpus.history.runs,  # A continued run wants other prompts.
    )
