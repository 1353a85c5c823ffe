"""One conversation while the target rewrites its replies, turn by turn."""

from dataclasses import replace
from typing import Any

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.encoder import MIN_REPLY_TOKENS, ChatEncoder, Turn, join_turns
from asyncdflash.data.chat.limits import (
    CUT_BY_LOOP,
    CUT_BY_REPLY_LIMIT,
    CUT_BY_SAMPLE_LIMIT,
    ends_in_loop,
)
from asyncdflash.data.formats.messages import Message, is_trained_reply
from asyncdflash.data.formats.responses import ParsedReply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import UnusableRecord


class Dialogue:
    """A conversation whose replies are being regenerated: read `prompt`, answer it, and repeat.

    A conversation whose first prompt cannot be used raises `UnusableRecord`. One that later
    outgrows a sample, or that the template comes to refuse, ends there and keeps its turns so far.
    """

    def __init__(self, chat: ChatEncoder, sample: Sample, max_length: int | None = None) -> None:
        self.sample = sample = without_logged_facts(sample)
        # What the target has to answer next, or None once all turns are done.
        self.prompt: list[int] | None = None
        # The conversation so far, as messages and as tokens.
        self.history = list(sample.messages[: sample.first_reply])
        self.turns: list[Turn] = []
        # The number of tokens that the target has written.
        self.written_tokens = 0
        # What first cut the conversation short, such as CUT_BY_LOOP, or "" if nothing has.
        self.cut_by = ""
        self._chat = chat
        self._max_length = max_length or chat.max_length
        self._messages_left = list(sample.messages[sample.first_reply :])
        # A raw text is [prompt, reply, prompt, ...]. These are its prompts after the first.
        self._text_prompts_left = list(sample.text[2::2])
        if not sample.messages:
            self._set_prompt(chat.first_prompt_ids(sample))
            return
        if self._messages_left[-1]["role"] != "assistant":
            self._messages_left.append({"role": "assistant", "content": ""})
        self._advance_to_next_reply()
        if not (self.prompt or self.turns or self.cut_by):
            raise UnusableRecord(ChatCause.NO_REPLY)

    @property
    def is_chat(self) -> bool:
        """Return whether a server can be sent messages, and not just a text to continue."""
        return bool(self.sample.messages) and self._chat.template.exists

    @property
    def reply_room(self) -> int:
        """Return the most tokens that the next reply may have within the sample's length limit."""
        return self._max_length - len(self.prompt or ())

    @property
    def turns_left(self) -> int:
        """Return the number of replies still to come, if no limit ends the conversation first."""
        current = 1 if self.prompt else 0
        later = sum(is_trained_reply(message) for message in self._messages_left)
        return current + later + len(self._text_prompts_left)

    @property
    def prompt_text(self) -> str:
        """Return the prompt as text for a server to continue. The server adds the BOS token."""
        return self._chat.decode(self.prompt or ()).removeprefix(self._chat.bos_text)

    def answer(self, reply: list[int]) -> None:
        """Take the token ids that the target generated for `prompt`, and move to the next turn."""
        assert self.prompt is not None
        finished = bool(reply) and reply[-1] in self._chat.vocabulary.end_ids
        self._add_turn(Turn(self.prompt, reply), message=None, finished=finished)

    def answer_from_server(self, reply: ParsedReply) -> None:
        """Take a server's reply to `prompt`: its ids if it gave any, or else its words."""
        assert self.prompt is not None
        chat = self._chat
        logged = replace(
            self.sample, served=True, reply_ids=reply.ids, reply_length=reply.num_tokens
        )
        if not reply.is_raw and self.sample.messages:
            logged = replace(logged, prompt_ids=reply.prompt_ids)
            turn = chat.turn(logged, [*self.history, reply.message], reply.finished)
            self._add_turn(turn, reply.message, reply.finished)
        elif reply.ids:
            self.answer(chat.logged_reply_ids(logged, reply.message, reply.finished))
        else:
            words, end_ids = chat.split_at_end_token(reply.message["content"])
            if reply.finished and not end_ids:
                end_ids = chat.end_token(logged)
            turn = chat.encode_turn(chat.decode(self.prompt), words)
            self.answer([*turn.reply, *end_ids])

    def record(self) -> dict[str, Any]:
        """Return the conversation as the fields of a line of replies.jsonl."""
        fields: dict[str, Any] = {}
        if self.sample.messages:
            messages = self.history
            if self.sample.prefilled and self.turns:
                # The reply continues the assistant's turn before it, so the two are one message.
                *earlier, prefill, reply = messages
                messages = [*earlier, reply | {"content": prefill["content"] + reply["content"]}]
            fields["messages"] = messages
            fields["tools"] = self.sample.tools
            fields["chat_template_kwargs"] = self.sample.template_args
        fields["samples"] = [
            {"input_ids": ids, "loss_mask": loss_mask} for ids, loss_mask in join_turns(self.turns)
        ]
        if self.cut_by:
            fields["cut"] = self.cut_by
        return fields

    def _add_turn(self, turn: Turn, message: Message | None, finished: bool) -> None:
        """Keep a new reply, note why it was cut if it was, and set the next prompt.

        `message` is the reply as a server parsed it. Without one, the reply's ids are decoded.
        `finished` is False if a length limit stopped the reply.
        """
        chat = self._chat
        if not (finished or self.cut_by):
            if ends_in_loop(turn.reply):
                self.cut_by = CUT_BY_LOOP
            else:
                self.cut_by = (
                    CUT_BY_SAMPLE_LIMIT
                    if len(turn.reply) >= self.reply_room
                    else CUT_BY_REPLY_LIMIT
                )
        self.turns.append(turn)
        self.written_tokens += len(turn.reply)
        self.prompt = None
        try:
            if self.sample.messages:
                message = message or chat.to_message(self.sample, turn.reply, turn.prompt)
                self.history.append(message)
                self._advance_to_next_reply()
            elif self._text_prompts_left:
                prompt = [*turn.prompt, *turn.reply]
                if not finished:
                    prompt += chat.end_token(self.sample)
                prompt += chat.encode_mid_text(self._text_prompts_left.pop(0))
                chat.check_prompt(prompt)
                self._set_prompt(prompt)
        except UnusableRecord as error:
            # The next prompt cannot be used, so the conversation ends with the turns so far.
            if error.cause is ChatCause.NO_ROOM:
                self.cut_by = self.cut_by or CUT_BY_SAMPLE_LIMIT

    def _set_prompt(self, prompt: list[int]) -> None:
        """Make this the next prompt, or mark the conversation as cut if no reply fits after it."""
        if len(prompt) + MIN_REPLY_TOKENS <= self._max_length:
            self.prompt = prompt
        else:
            self.cut_by = self.cut_by or CUT_BY_SAMPLE_LIMIT

    def _advance_to_next_reply(self) -> None:
        """Move messages into the history up to the next reply to regenerate, and set its prompt."""
        while self._messages_left:
            message = self._messages_left.pop(0)
            if is_trained_reply(message):
                has_tool_result = self._messages_left and self._messages_left[0]["role"] == "tool"
                if not has_tool_result:
                    self._set_prompt(self._chat.prompt(self.sample, self.history))
                    return
                # The recorded tool result would not fit a new call, so the old call is trained.
                old_call = self._chat.turn(self.sample, [*self.history, message], finished=True)
                self.turns.append(old_call)
            self.history.append(message)


def without_logged_facts(sample: Sample) -> Sample:
    """Drop the ids and counts that a server logged, which say nothing about new replies.

    The sample's replies then no longer count as the target's own. The prompt's ids stay if the
    sample has no messages to render a prompt from.
    """
    if not sample.served:
        return sample
    prompt_ids = () if sample.messages else sample.prompt_ids
    return replace(sample, served=False, prompt_ids=prompt_ids, reply_ids=(), reply_length=0)
