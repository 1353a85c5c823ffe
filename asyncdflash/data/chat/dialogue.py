"""One conversation while the target rewrites its replies, turn by turn."""

from dataclasses import replace
from typing import Any, NamedTuple

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.encoder import Chat, Turn, join
from asyncdflash.data.chat.limits import BY_LOOP, BY_REPLY, BY_SAMPLE, loops
from asyncdflash.data.formats.messages import Message, is_trained
from asyncdflash.data.formats.responses import Reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import UnusableRecord


class Prompt(NamedTuple):
    """A serving prompt for evaluation, and the file or dataset that it is from.

    `keys` are those of its question, and `line` the conversation as JSON, if it is one.
    """

    ids: list[int]
    source: str
    keys: tuple[int, ...] = ()
    line: str = ""


class Dialogue:
    """`prompt` is what the target has to answer next, or None once all turns are done.

    A conversation whose first prompt cannot be used is an InputError. One that later outgrows a
    sample, or that the template comes to refuse, ends there and keeps its turns so far. `cut`
    says what first cut it short, if a limit did.
    """

    def __init__(self, chat: Chat, sample: Sample, longest: int | None = None) -> None:
        self.sample = sample = unserved(sample)
        self.history = list(sample.messages[: sample.first_reply])
        self.turns: list[Turn] = []
        self.written = 0  # tokens
        self.prompt: list[int] | None = None
        self.cut = ""
        self._chat, self._longest = chat, longest or chat.longest
        self._ahead = list(sample.messages[sample.first_reply :])
        self._texts = list(sample.text[2::2])
        if not sample.messages:
            self._ask(chat.opening(sample))
            return
        if self._ahead[-1]["role"] != "assistant":
            self._ahead.append({"role": "assistant", "content": ""})
        self._advance()
        if not (self.prompt or self.turns or self.cut):
            raise UnusableRecord(ChatCause.NO_REPLY)

    @property
    def is_chat(self) -> bool:
        """Whether a server can be sent messages, and not just a text to continue."""
        return bool(self.sample.messages) and self._chat.template.exists

    @property
    def room(self) -> int:
        """The tokens that a sample has left for the next reply."""
        return self._longest - len(self.prompt or ())

    @property
    def turns_left(self) -> int:
        """The replies still to be written, about."""
        return bool(self.prompt) + len(self._texts) + sum(map(is_trained, self._ahead))

    @property
    def prompt_text(self) -> str:
        """The prompt for a server to continue; it adds the start token itself."""
        return self._chat.decode(self.prompt or ()).removeprefix(self._chat.start)

    def answer(self, reply: list[int]) -> None:
        """Take a reply as generated. Its text only serves the turns that follow."""
        assert self.prompt is not None
        ended = any(token in self._chat.vocabulary.end_ids for token in reply[-1:])
        self._take(Turn(self.prompt, reply), None, ended)

    def answer_from_server(self, reply: Reply) -> None:
        """Take a server's ids or, failing those, its words: a message, or the raw text."""
        assert self.prompt is not None
        chat, message, finished = self._chat, reply.message, reply.finished
        logged = replace(self.sample, served=True, reply_ids=reply.ids, reply_length=reply.length)
        if not reply.is_raw and self.sample.messages:
            logged = replace(logged, prompt_ids=reply.prompt_ids)
            self._take(chat.turn(logged, [*self.history, message], finished), message, finished)
        elif reply.ids:
            self.answer(chat.as_generated(logged, message, finished))
        else:
            words, end = chat.until_end(message["content"])
            ids = chat.continuation(chat.decode(self.prompt), words).reply
            self.answer([*ids, *(end or chat.end(logged) * finished)])

    def record(self) -> dict[str, Any]:
        """The conversation as a line of replies.jsonl."""
        samples = [{"input_ids": ids, "loss_mask": mask} for ids, mask in join(self.turns)]
        tokens = {"samples": samples} | ({"cut": self.cut} if self.cut else {})
        if not self.sample.messages:
            return tokens
        messages = self.history
        if self.sample.prefilled and self.turns:
            *earlier, start, rest = messages
            messages = [*earlier, rest | {"content": start["content"] + rest["content"]}]
        return {
            "messages": messages,
            "tools": self.sample.tools,
            "chat_template_kwargs": self.sample.template_args,
            **tokens,
        }

    def _take(self, turn: Turn, message: Message | None, ended: bool) -> None:
        chat = self._chat
        if not (ended or self.cut):
            limit = BY_SAMPLE if len(turn.reply) >= self.room else BY_REPLY
            self.cut = BY_LOOP if loops(turn.reply) else limit
        self.turns.append(turn)
        self.written += len(turn.reply)
        self.prompt = None
        try:
            if self.sample.messages:
                self.history.append(message or chat.message(self.sample, turn.reply, turn.prompt))
                self._advance()
            elif self._texts:
                so_far = [*turn.prompt, *turn.reply, *([] if ended else chat.end(self.sample))]
                self._ask(chat.with_room(so_far + chat.encode_within(self._texts.pop(0))))
        except UnusableRecord as error:
            if error.cause is ChatCause.NO_ROOM:
                self.cut = self.cut or BY_SAMPLE

    def _ask(self, prompt: list[int]) -> None:
        if len(prompt) + 2 <= self._longest:
            self.prompt = prompt
        else:
            self.cut = self.cut or BY_SAMPLE

    def _advance(self) -> None:
        while self._ahead:
            message = self._ahead.pop(0)
            if is_trained(message):
                if not (self._ahead and self._ahead[0]["role"] == "tool"):
                    self._ask(self._chat.prompt(self.sample, self.history))
                    return
                # The result on record answers this call, and would not fit another.
                self.turns.append(self._chat.turn(self.sample, [*self.history, message], True))
            self.history.append(message)


def unserved(sample: Sample) -> Sample:
    """For new replies: what a server logged of the old ones says nothing of those."""
    if not sample.served:
        return sample
    ids = () if sample.messages else sample.prompt_ids
    return replace(sample, served=False, prompt_ids=ids, reply_ids=(), reply_length=0)


def first_prompt(chat: Chat, sample: Sample) -> list[int]:
    """The serving prompt of a sample's first reply, which is what evaluation decodes from."""
    return chat.prompt(sample, first_history(sample)) if sample.messages else chat.opening(sample)


def first_history(sample: Sample) -> list[Message]:
    """The turns before a sample's first reply."""
    trained = [*map(is_trained, sample.messages), True]
    return list(sample.messages[: trained.index(True, sample.first_reply)])
