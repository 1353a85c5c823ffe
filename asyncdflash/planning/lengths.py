"""How long a job's samples will be, before the target has written its replies."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.limits import (
    MAX_CUT_SHARE,
    SHORT_REPLY_TOKENS,
    long_limits,
    short_limits,
)
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.shared_prefixes import shared_prefix_lengths
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.earlier_runs import open_earlier_replies
from asyncdflash.storage.run_dir import RunDir

# Sample size for the estimates of a data set's lengths.
SAMPLE_SIZE = 2048
# This many prompts are tokenised again, to find the system prompts.
_PROMPTS_FOR_OPENINGS = 32
# Fewer written replies than this say too little about the lengths of the rest.
_MIN_MEASURED_REPLIES = 32
# Guesses of mean lengths: of a reply that no limit cuts, and of a prompt that the target writes.
_CHAT_REPLY_TOKENS = 500
_REASONING_REPLY_TOKENS = 4000
_SELF_PROMPT_TOKENS = 64
# The chat models under this size that have been measured write shorter replies.
_SMALL_MODEL_PARAMETERS = 2e9
_SMALL_CHAT_REPLY_TOKENS = 300


@dataclass(frozen=True, kw_only=True)
class SampleLengths:
    """The lengths of a job's samples in tokens, counted where they are known and else estimated.

    Attributes:
        ready: One length for each sample that is trained on as it is.
        prompts: For each conversation whose replies the target writes, its tokens beside those.
        replies: For each of those conversations, the length of all its replies together.
        already_written: How many of those conversations an earlier command has finished.
        basis: A sentence for the user on where the lengths come from.
        openings: For a random few of those conversations, the token ids of any system prompt that
            each has in common with others.
    """

    ready: np.ndarray
    prompts: np.ndarray
    replies: np.ndarray
    already_written: int
    basis: str
    openings: tuple[np.ndarray, ...] = ()

    def shared_opening(self, number: int) -> np.ndarray:
        """Return the first token ids that conversation `number` is taken to share with others."""
        if not self.openings:
            return np.zeros(0, np.int32)
        return self.openings[number % len(self.openings)][: int(self.prompts[number])]

    @property
    def shared_prompts(self) -> np.ndarray:
        """The length of each conversation's `shared_opening`."""
        opening_lengths = np.array([len(opening) for opening in self.openings], int)
        shared: np.ndarray = np.minimum(np.resize(opening_lengths, len(self.prompts)), self.prompts)
        return shared

    @property
    def samples(self) -> np.ndarray:
        """The length of every sample, once all replies are written."""
        return np.concatenate([self.ready, self.prompts + self.replies])

    @property
    def has_replies_to_write(self) -> bool:
        return len(self.replies) > self.already_written


def estimate_lengths(settings: Settings, corpus: Corpus, parameters: int) -> SampleLengths:
    """Estimate the length of each sample that the job will train on.

    The replies' lengths come from `plan.reply_tokens`, or else from the replies that the target
    has already written, or else from a guess for a target with so many `parameters`.
    """
    # `turns` has the number of replies to write in each conversation.
    ready, prompts, turns = corpus.known_lengths()
    if not len(prompts):
        basis = "The samples' tokens are counted."
        return SampleLengths(
            ready=ready, prompts=prompts, replies=prompts, already_written=0, basis=basis
        )
    # The prompts past the data's own are those that the target has yet to write.
    is_self_prompt = np.arange(len(prompts)) >= len(corpus.pending_ids)
    prompts = np.where(is_self_prompt, prompts + _SELF_PROMPT_TOKENS, prompts)

    chat = corpus.chat
    # A run that continues another begins with that one's replies.
    inherited, _ = open_earlier_replies(settings, chat)
    replies_file = RunDir(settings.output).replies if inherited is None else inherited.path
    written, measured = _measure_replies(replies_file)
    if mean := settings.plan.reply_tokens:
        typical = _geometric_lengths(mean, _reply_limit(settings, chat, mean))
        source = "as plan.reply_tokens says"
    elif len(measured) >= min(_MIN_MEASURED_REPLIES, len(prompts)):
        typical = measured
        source = f"as in the {written:,} conversations of {replies_file}"
    else:
        typical, source = _guess_reply_lengths(settings, chat, parameters)

    per_turn = np.resize(np.random.default_rng(0).permutation(typical), len(prompts))
    limits = corpus.raised_limits(settings)
    room_for_replies = limits.sample - prompts
    return SampleLengths(
        ready=ready,
        prompts=prompts,
        replies=np.maximum(1, np.minimum(turns * per_turn, room_for_replies)),
        already_written=min(written, len(prompts)),
        basis=f"A reply has {typical.mean():,.0f} tokens on average, {source}.",
        openings=_shared_openings(corpus),
    )


def _shared_openings(corpus: Corpus) -> tuple[np.ndarray, ...]:
    """Return the system prompt that each of a random few prompts shares with others of them."""
    numbers = np.random.default_rng(0).permutation(len(corpus.pending_ids))[:_PROMPTS_FOR_OPENINGS]
    prompts = [
        np.array(corpus.dialogue(number).prompt or [], np.int32) for number in numbers.tolist()
    ]
    lengths = shared_prefix_lengths(prompts.__getitem__, len(prompts))
    return tuple(prompt[:length] for prompt, length in zip(prompts, lengths, strict=True))


def _guess_reply_lengths(
    settings: Settings, chat: ChatEncoder, parameters: int
) -> tuple[np.ndarray, str]:
    """Guess reply lengths by whether the chat template lets the model reason, and by its size.

    Return the lengths, and a clause that tells the user how to get a better estimate.
    """
    delimiters = chat.delimiters(Sample())
    reasons = delimiters.closer and not delimiters.prompt_closes_reasoning(delimiters.prefill)
    is_small = parameters < _SMALL_MODEL_PARAMETERS
    chat_mean = _SMALL_CHAT_REPLY_TOKENS if is_small else _CHAT_REPLY_TOKENS
    uncut_mean = _REASONING_REPLY_TOKENS if reasons else chat_mean
    limit = _reply_limit(settings, chat, uncut_mean)
    # This is the mean of an exponential distribution that is cut at the limit.
    mean = uncut_mean * -math.expm1(-limit / uncut_mean)
    source = (
        f"which is a guess for a {'reasoning' if reasons else 'chat'} model. To measure it, run "
        "generate with --data.limit 256 first; the run reuses those replies"
    )
    return _geometric_lengths(mean, limit), source


def _reply_limit(settings: Settings, chat: ChatEncoder, mean_length: float) -> int:
    """Predict the limit on a reply's tokens, for replies that average `mean_length` uncut.

    Regeneration begins with a short limit, and raises it if that cuts too many replies.
    """
    share_over_short_limit = math.exp(-SHORT_REPLY_TOKENS / mean_length)
    if share_over_short_limit > MAX_CUT_SHARE:
        return long_limits(settings, chat.max_length).reply
    return short_limits(settings, chat.max_length).reply


def _geometric_lengths(mean: float, limit: int) -> np.ndarray:
    """Return evenly spaced quantiles of geometric lengths that, cut at `limit`, have this mean.

    Such a reply is as likely to end at any token as at any other.
    """
    probabilities = (np.arange(SAMPLE_SIZE) + 0.5) / SAMPLE_SIZE
    unit_quantiles = -np.log(probabilities)
    # Cutting lowers the mean, so the scale that gives the wanted mean is found on a grid.
    scales = np.geomspace(1, 1e4 * limit, num=256)
    mean_by_scale = np.minimum(scales[:, None] * unit_quantiles, limit).mean(axis=1)
    scale = np.interp(mean, mean_by_scale, scales)
    lengths: np.ndarray = np.minimum(scale * unit_quantiles, limit)
    return lengths.round()


def _measure_replies(replies_file: Path) -> tuple[int, np.ndarray]:
    """Count the conversations in a replies.jsonl, and measure the replies of a spread of them.

    Return the count, and the mean reply length of each measured one. A missing file has none.
    """
    conversations = 0
    lengths = []
    with suppress(OSError), replies_file.open("rb") as lines:
        conversations = sum(1 for _ in lines)
        lines.seek(0)
        stride = 1 + conversations // SAMPLE_SIZE
        for line in islice(lines, 0, None, stride):
            # The estimate skips a damaged line. The run itself reports it.
            with suppress(ValueError, LookupError, TypeError):
                lengths.append(_mean_reply_length(line))
    return conversations, np.array(lengths)


def _mean_reply_length(line: bytes) -> float:
    """Return the mean length of the replies in one conversation's line of replies.jsonl.

    A reply is a run of ones in a sample's loss mask.
    """
    samples = json.loads(line)["samples"]
    loss_mask = np.concatenate([[0, *sample["loss_mask"]] for sample in samples])
    replies = np.count_nonzero(np.diff(loss_mask) > 0)
    return float(loss_mask.sum() / max(1, replies))
