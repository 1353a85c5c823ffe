"""From a Sample to tokens: each reply as the target wrote it, after its serving prompt."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.causes import LOG_IDS_OR_REGENERATE, ChatCause
from asyncdflash.data.chat.delimiters import Delimiters, find_delimiters
from asyncdflash.data.chat.limits import longest_sample
from asyncdflash.data.chat.reply_text import Written, as_written
from asyncdflash.data.chat.template import ANSWERED, ASKED, CONTENT, QUESTION, Template
from asyncdflash.data.formats.messages import Message, is_blank, is_trained
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.tokens import Tokens, short_hash
from asyncdflash.errors import InputError, UnusableRecord


@dataclass(frozen=True)
class Vocabulary:
    """The rows of the target's embedding, and the ids that end a reply.

    Samples may be long only if the target's `context` is given.
    """

    size: int
    end_ids: tuple[int, ...]
    context: int = 0


class Turn(NamedTuple):
    """What a server feeds the target, and what the target writes."""

    prompt: Sequence[int]
    reply: Sequence[int]


class Chat:
    """The target's tokenizer and template. Several threads may use one."""

    def __init__(self, settings: Settings, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.longest = longest_sample(settings, vocabulary.context)
        # This call also clears the tokenizer's own padding and truncation, after which encoding
        # changes nothing in it, and threads can share it.
        starts = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.start = tokenizer.bos_token if starts else ""
        # For a short text, transformers' wrapping takes as long as the encoding.
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self.template = template = Template(settings.data, tokenizer, starts)
        self._end_texts = {text: end for end in vocabulary.end_ids if (text := self.decode([end]))}
        self._delimiters = lru_cache(64)(lambda x: find_delimiters(template, json.loads(x)))

    @cached_property
    def digests(self) -> dict[str, str]:
        """Tell one tokenizer, and one template, from another."""
        pieces = self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))
        parts = {"tokenizer": pieces, "template": self.template.text}
        return {name: f"{short_hash(json.dumps(x).encode()):016x}" for name, x in parts.items()}

    def delimiters(self, sample: Sample) -> Delimiters:
        args = sample.template_args
        return self._delimiters(json.dumps(dict(args), default=str) if args else "{}")

    def tokens(self, sample: Sample) -> list[Tokens]:
        """The sample's trained turns, in as few samples as can be. InputError names the cause."""
        return self.measure(sample)[0]

    def measure(self, sample: Sample) -> tuple[list[Tokens], bool]:
        """As `tokens`, and whether anything was cut."""
        samples, cut = self.fit(self._whole(sample))
        if samples:
            return samples, cut
        raise self._no_room() if cut else UnusableRecord(ChatCause.NO_REPLY)

    def fit(self, samples: Iterable[Sequence[Sequence[int]]]) -> tuple[list[Tokens], bool]:
        """Cut (ids, mask) pairs to length, and keep those that have an anchor and a label."""
        fitting, cut = [], False
        for ids, mask in samples:
            cut |= len(ids) > self.longest
            trained = np.array(mask[: self.longest], bool)
            if (trained[1:] & trained[:-1]).any():
                fitting.append(
                    Tokens(np.array(self._known(ids)[: self.longest], np.int32), trained)
                )
        return fitting, cut

    def unshown(self, sample: Sample) -> tuple[str, ...]:
        """The keys of the sample's replies that the template has no place for."""
        marks = self.delimiters(sample)
        thinks = marks.closer and not marks.closes(marks.prefill)
        keys = ["tool_calls"] * (not marks.shows_calls) + ["reasoning_content"] * (not thinks)
        has_ids = sample.tokens or sample.reply_ids
        replies = () if has_ids else sample.messages[sample.first_reply :]
        return tuple(key for key in keys if any(key in reply for reply in replies))

    def prompt(self, sample: Sample, history: Sequence[Message]) -> list[int]:
        """The serving prompt after `history`. InputError if it leaves no room for a reply."""
        return self.with_room(self.encode(self.template.prompt(sample, history))[0])

    def opening(self, sample: Sample) -> list[int]:
        """The prompt of a text or of ready tokens. One that is all reply gives its first words."""
        as_text = replace(sample, reply_ids=(), served=False)
        ids, mask = next(iter(self._whole(as_text)), ((), ()))
        start = mask.index(1) if 1 in mask else len(ids)
        if start <= 1 < len(ids):
            start = min(len(ids) // 2, self.longest // 2, 64)
        return self.with_room(list(ids[:start]))

    def turn(self, sample: Sample, messages: Sequence[Message], finished: bool) -> Turn:
        """The last of `messages` as the target would have written it after the others."""
        *history, message = messages
        before, marks = self.template.prompt(sample, history), self.delimiters(sample)
        if sample.reply_ids:
            prompt = sample.prompt_ids or self.encode(before)[0]
            return Turn(prompt, self.as_generated(sample, message, finished))
        message = message | {"content": self._without_end(message["content"])}
        if any(self.until_end(str(part))[1] for part in message.values()):
            raise UnusableRecord(ChatCause.QUOTES_END_TOKEN, LOG_IDS_OR_REGENERATE)
        if not (sample.prefilled and len(history) == sample.first_reply):
            written = as_written(
                marks,
                before,
                message,
                finished,
                sample.served,
                lambda last: self.template.render(sample, [*history, last]),
            )
        elif message.keys() & {"reasoning_content", "tool_calls"}:
            raise UnusableRecord(ChatCause.SPLIT_CONTINUATION, LOG_IDS_OR_REGENERATE)
        else:
            written = Written([message["content"] + marks.tail * finished])
        turn = self._likeliest(sample, before, written, message, finished)
        return turn._replace(prompt=self._logged_prompt(sample, history) or turn.prompt)

    def as_generated(self, sample: Sample, message: Message, finished: bool) -> list[int]:
        """The reply's ids as a server gave them, with the end token that some leave out."""
        ids = list(sample.reply_ids)
        self._verify(ids, message.get("reasoning_content") or message["content"])
        lacks_end = finished and ids[-1] not in self.vocabulary.end_ids
        return ids + self.end(sample) * lacks_end

    def continuation(self, before: str, reply: str) -> Turn:
        """The ids of a prompt, and those of `reply` as they would follow."""
        prompt, whole = self.encode(before, before + reply)
        if whole[: len(prompt)] == prompt:
            return Turn(prompt, whole[len(prompt) :])
        # One token spans the seam, which a model cannot write.
        return Turn(prompt, self.encode_within(reply))

    def end(self, sample: Sample) -> list[int]:
        """The token with which the target ends an answer."""
        marks = self.delimiters(sample)
        end = self.until_end(marks.tail)[1] or self.until_end(marks.next_turn)[1]
        return end or list(self.vocabulary.end_ids[:1])

    def until_end(self, text: str) -> tuple[str, list[int]]:
        """A text up to its first end token, and that token if there is one."""
        ends = [(at, end) for mark, end in self._end_texts.items() if (at := text.find(mark)) >= 0]
        return (text[: min(ends)[0]], [min(ends)[1]]) if ends else (text, [])

    def message(
        self, sample: Sample, reply: Sequence[int], prompt: Sequence[int] | None = None
    ) -> Message:
        """A generated reply as a client would send it back, with its reasoning set apart."""
        marks = self.delimiters(sample)
        ends = [reply.index(end) for end in self.vocabulary.end_ids if end in reply]
        text = self.decode(reply[: min(ends, default=None)])
        text = text.removesuffix(self.until_end(marks.tail)[0])
        before = self.decode(prompt[-32:]) if prompt and marks.opener else marks.prefill
        thought, answer = marks.split(before, text)
        if thought is None:
            return {"role": "assistant", "content": (answer or "").removeprefix(marks.lead)}
        parts = {"content": (answer or "").lstrip(), "reasoning_content": thought.strip()}
        return {"role": "assistant", **parts}

    def user_start(self) -> tuple[list[int], tuple[int, ...]]:
        """The template up to a user's first word, and the ids that end the user's turn."""
        before, _, after = self.template.prompt(Sample(), [ASKED]).partition(QUESTION)
        start, end = self.encode(before, after.lstrip())
        marks = [token for token in end[:1] if token in self.tokenizer.added_tokens_decoder]
        return start or list(self.vocabulary.end_ids[:1]), (*self.vocabulary.end_ids, *marks)

    def encode(self, *texts: str) -> list[list[int]]:
        """The ids of each text. Those of a huge one end somewhere past the longest sample."""
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:
            raise UnusableRecord(ChatCause.NOT_UTF8) from error
        enough = 16 * self.longest + 1024
        heads = self._encode([text[:enough] for text in texts])
        return [
            self._encode([text])[0] if len(text) > enough and len(ids) < self.longest + 64 else ids
            for text, ids in zip(texts, heads, strict=True)
        ]

    def encode_within(self, text: str) -> list[int]:
        """The ids of a text that follows another. At a text's start some tokenizers add a space."""
        lead, led = self.encode("\ue000", "\ue000" + text)
        return led[len(lead) :] if led[: len(lead)] == lead else self.encode(text)[0]

    def decode(self, ids: Sequence[int]) -> str:
        if self._backend:
            return str(self._backend.decode(list(ids), skip_special_tokens=False))
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def with_room(self, prompt: list[int]) -> list[int]:
        """`prompt`, or an InputError if no reply fits after it."""
        if not prompt:
            raise UnusableRecord(ChatCause.NO_PROMPT)
        if len(prompt) + 2 > self.longest:
            raise self._no_room()
        return list(self._known(prompt))

    def _no_room(self) -> UnusableRecord:
        return UnusableRecord(ChatCause.NO_ROOM, f"{self.longest} tokens")

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend:
            return [x.ids for x in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    def _known(self, ids: Sequence[int]) -> Sequence[int]:
        if min(ids) < 0 or max(ids) >= self.vocabulary.size:
            raise UnusableRecord(ChatCause.UNKNOWN_TOKEN, f"{self.vocabulary.size} tokens")
        return ids

    def _verify(self, ids: Sequence[int], text: str) -> None:
        """Refuse logged ids that do not spell the start of the text logged beside them."""
        spelt = self.decode(self._known(ids))
        if not all(word in spelt for word in text[:80].replace("\ufffd", " ").split()[:-1][:4]):
            raise UnusableRecord(ChatCause.OTHER_TOKENIZER)

    def _logged_prompt(self, sample: Sample, history: Sequence[Message]) -> Sequence[int]:
        if sample.prompt_ids:
            asked = [message["content"] for message in history if message["role"] == "user"]
            self._verify(sample.prompt_ids, "".join(asked[-1:]))
        return sample.prompt_ids

    def _without_end(self, text: str) -> str:
        """A log may show the end token as text."""
        last = text.rstrip()
        return next((last[: -len(end)] for end in self._end_texts if last.endswith(end)), text)

    def _whole(self, sample: Sample) -> Sequence[Sequence[Sequence[int]]]:
        """The sample's (ids, mask) pairs, before any cut."""
        return sample.tokens or join(self._texts(sample) if sample.text else self._turns(sample))

    def _texts(self, sample: Sample) -> Iterator[Turn]:
        before = self.start
        for asked, said in zip(sample.text[::2], sample.text[1::2], strict=True):
            before, said = before + asked.removeprefix(self.start), said.removeprefix(self.start)
            prompt, reply = self.continuation(before, said)
            if sample.reply_ids:
                reply = self.as_generated(sample, {"content": said}, sample.finished)
            elif sample.served and sample.finished and said == self._without_end(said):
                reply = [*reply, *self.end(sample)]
            yield Turn(sample.prompt_ids or prompt, reply)
            before += said

    def _turns(self, sample: Sample) -> Iterator[Turn]:
        messages = sample.messages
        for i in range(sample.first_reply, len(messages)):
            if is_trained(messages[i]) and (sample.reply_ids or not is_blank(messages[i])):
                finished = sample.finished or i + 1 < len(messages)
                yield (turn := self.turn(sample, messages[: i + 1], finished))
                if len(turn.prompt) > self.longest:
                    return

    def _likeliest(
        self, sample: Sample, before: str, written: Written, message: Message, finished: bool
    ) -> Turn:
        """Of the texts that the target may have written, one as long as its server counted."""

        def encoded(text: str) -> Turn:
            words, end = self.until_end(text)
            prompt, reply = self.continuation(before, words)
            return Turn(prompt, [*reply, *((end or self._next_role(message)) if finished else ())])

        first, counted = encoded(written.texts[0]), sample.reply_length
        if counted == len(first.reply):
            return first
        for other in map(encoded, written.texts[1:] if counted else ()):
            if counted == len(other.reply):
                return other
        if sample.served and written.doubt:
            raise written.doubt
        if counted > 2 * len(first.reply) + 16 and sum(map(len, first)) < self.longest:
            raise UnusableRecord(ChatCause.UNLOGGED_TOKENS, LOG_IDS_OR_REGENERATE)
        return first

    def _next_role(self, message: Message) -> list[int]:
        """Where a template closes no turn, the target ends one by opening the next."""
        following = self.delimiters(Sample()).next_turn
        if "tool_calls" in message:
            result = {"role": "tool", "content": QUESTION}
            try:
                following = self.template.render(Sample(), [ASKED, ANSWERED, result])
            except InputError:
                return []
            following = following.partition(CONTENT)[2]
        words, end = self.until_end(following)
        return [] if words.strip() else end


def join(turns: Iterable[Turn]) -> list[tuple[list[int], list[int]]]:
    """Turns as (ids, mask) pairs. They share one only while each is a prefix of the next."""
    samples: list[tuple[list[int], list[int]]] = []
    for prompt, reply in turns:
        shares = samples and list(prompt[: len(samples[-1][0])]) == samples[-1][0]
        mask = samples.pop()[1] if shares else []
        # An end token alone is not trained: the template does not show this kind of turn.
        mask += [0] * (len(prompt) - len(mask)) + [int(len(reply) > 1)] * len(reply)
        samples.append(([*prompt, *reply], mask))
    return samples
