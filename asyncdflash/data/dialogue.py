"""One conversation while the target rewrites its replies, turn by turn."""

from contextlib import suppress
from typing import Any, NamedTuple

from asyncdflash.data.chat import Chat, Turn, join
from asyncdflash.errors import InputError
from asyncdflash.sample import Message, Sample


class Prompt(NamedTuple):
    """A serving prompt for evaluation, and the file or dataset that it is from."""

    ids: list[int]
    source: str


class Dialogue:
    """`prompt` is what the target has to answer next, or None once all turns are done.

    A conversation whose first prompt cannot be used is an InputError. One that later outgrows a
    sample, or that the template comes to refuse, ends there and keeps its turns so far.
    """

    def __init__(self, chat: Chat, sample: Sample) -> None:
        self.sample = sample
        self.history = list(sample.messages[: sample.first_reply])
        self.turns: list[Turn] = []
        self.written = 0  # tokens
        self.prompt: list[int] | None = None
        self._chat = chat
        self._ahead = list(sample.messages[sample.first_reply :])
        if not sample.messages:
            self.prompt = chat.opening(sample)
            return
        if self._ahead[-1]["role"] != "assistant":
            self._ahead.append({"role": "assistant", "content": ""})
        self._advance()

    @property
    def is_chat(self) -> bool:
        """Whether a server can be sent messages, and not just a text to continue."""
        return bool(self.sample.messages) and self._chat.has_template

    @property
    def room(self) -> int:
        """The tokens that a sample has left for the next reply."""
        return self._chat.longest - len(self.prompt or ())

    @property
    def turns_left(self) -> int:
        """The replies still to be written, about."""
        return bool(self.prompt) + sum(message["role"] == "assistant" for message in self._ahead)

    @property
    def prompt_text(self) -> str:
        """The prompt for a server to continue; it adds the start token itself."""
        return self._chat.decode(self.prompt or ()).removeprefix(self._chat.start)

    def answer(self, reply: list[int]) -> None:
        """Take a reply as generated. Its text only serves the turns that follow."""
        assert self.prompt is not None
        self._take(Turn(self.prompt, reply), None)

    def answer_in_words(self, message: Message, finished: bool) -> None:
        """Take a server's reply."""
        assert self.prompt is not None
        if self.is_chat:
            turn = self._chat.turn(self.sample, [*self.history, message], finished)
        else:
            text = message["content"]
            whole = self._chat.encode(self._chat.decode(self.prompt) + text)[0]
            end = list(self._chat.vocabulary.end_ids[:finished])
            turn = Turn(self.prompt, self._chat.continuation(self.prompt, whole, text) + end)
        self._take(turn, message)

    def record(self) -> dict[str, Any]:
        """The conversation as a line of replies.jsonl."""
        samples = [{"input_ids": ids, "loss_mask": mask} for ids, mask in join(self.turns)]
        if not self.sample.messages:
            return {"samples": samples}
        return {
            "messages": self.history,
            "tools": self.sample.tools,
            "chat_template_kwargs": self.sample.template_args,
            "samples": samples,
        }

    def _take(self, turn: Turn, message: Message | None) -> None:
        self.turns.append(turn)
        self.written += len(turn.reply)
        self.prompt = None
        with suppress(InputError):
            self.history.append(message or self._chat.message(self.sample, turn.reply))
            self._advance()

    def _advance(self) -> None:
        while self._ahead:
            message = self._ahead.pop(0)
            if message["role"] == "assistant":
                if not (self._ahead and self._ahead[0]["role"] == "tool"):
                    self.prompt = self._chat.prompt(self.sample, self.history)
                    return
                # The result on record answers this call, and would not fit another.
                self.turns.append(self._chat.turn(self.sample, [*self.history, message], True))
            self.history.append(message)


def first_prompt(chat: Chat, sample: Sample) -> list[int]:
    """The serving prompt of a sample's first reply, which is what evaluation decodes from."""
    return chat.prompt(sample, first_history(sample)) if sample.messages else chat.opening(sample)


def first_history(sample: Sample) -> list[Message]:
    """The turns before a sample's first reply."""
    roles = [message["role"] for message in sample.messages] + ["assistant"]
    return list(sample.messages[: roles.index("assistant", sample.first_reply)])
