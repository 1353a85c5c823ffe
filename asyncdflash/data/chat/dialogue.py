"""One conversation while the target rewrites its replies, turn by turn."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.encoder import MIN_REPLY_TOKENS, ChatEncoder, Turn
from asyncdflash.data.chat.limits import (
    CUT_BY_LOOP,
    CUT_BY_REPLY_LIMIT,
    CUT_BY_SAMPLE_LIMIT,
)
from asyncdflash.data.chat.loops import is_repetitive, loop_start
from asyncdflash.data.chat.prompt import first_prompt, trained_indexes
from asyncdflash.data.formats.image_marks import marked_keys, with_image_urls
from asyncdflash.data.formats.messages import Message, has_tool_result
from asyncdflash.data.formats.responses import ParsedReply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.tree import TreeBuilder
from asyncdflash.errors import UnusableRecord
from asyncdflash.storage.run_dir import stored_image_path
from asyncdflash.target.image_ids import keys_in_ids

_USUAL_TOKEN_CHARACTERS = 4


class _Step(NamedTuple):
    """A turn to train, at the message with this index."""

    message_index: int
    # Whether the target writes it. Otherwise the recorded message is trained.
    is_written: bool
    # Whether later turns follow the new reply, and not the recorded one.
    replaces: bool


class Dialogue:
    """A conversation whose replies are being regenerated: read `prompt`, answer it, and repeat.

    One that outgrows a sample, or that the template comes to refuse, ends there and keeps its turns
    so far. `side_replies` has, by a message's index, the number of further replies to write at that
    turn. They are trained, but the conversation does not go on from them.
    """

    def __init__(
        self,
        chat: ChatEncoder,
        sample: Sample,
        max_length: int | None = None,
        side_replies: Mapping[int, int] | None = None,
    ) -> None:
        self.sample = sample = without_logged_facts(sample)
        # What the target has to answer next, or None once all turns are done.
        self.prompt: list[int] | None = None
        # The conversation so far.
        self.history: list[Message] = []
        # The turns that are done, and the ids of the latest one's reply.
        self.turn_count = 0
        self.last_reply: list[int] = []
        # The number of tokens that the target has written.
        self.written_tokens = 0
        # What first cut the conversation short, such as CUT_BY_LOOP, or "" if nothing has.
        self.cut_by = ""
        self.chat = chat
        self._max_length = max_length or chat.max_length
        self._tree = TreeBuilder()
        # The turns to come, from that of `prompt` on.
        self._steps = deque(_steps(sample, Counter(side_replies)))
        # A raw text is [prompt, reply, prompt, ...]. These are its prompts after the first.
        self._text_prompts_left = list(sample.text[2::2])
        if sample.messages:
            self._advance_to_next_reply()
        else:
            self._set_prompt(chat.first_prompt_ids(sample))

    @property
    def is_chat(self) -> bool:
        """Return whether a server can be sent messages, and not just a text to continue."""
        return bool(self.sample.messages) and self.chat.template.exists

    @property
    def reply_room(self) -> int:
        """Return the most tokens that the next reply may have within the sample's length limit."""
        return self._max_length - len(self.prompt or ())

    @property
    def is_last_turn(self) -> bool:
        """Return whether the target has nothing to write after its reply to `prompt`."""
        written_count = sum(step.is_written for step in self._steps)
        return written_count <= 1 and not self._text_prompts_left

    @property
    def prompt_text(self) -> str:
        """Return the prompt as text for a server to continue. The server adds the BOS token."""
        return self.chat.decode(self.prompt or ()).removeprefix(self.chat.bos_text)

    def answer(self, reply: list[int]) -> None:
        """Take the token ids that the target generated for `prompt`, and move to the next turn."""
        assert self.prompt is not None
        finished = bool(reply) and reply[-1] in self.chat.vocabulary.end_ids
        self._add_turn(Turn(self.prompt, reply), message=None, finished=finished)

    def answer_from_server(self, reply: ParsedReply) -> None:
        """Take a server's reply to `prompt`: its ids if it gave any, or else its words."""
        assert self.prompt is not None
        chat = self.chat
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
            if self.sample.prefilled and self.turn_count:
                # The reply continues the assistant's turn before it, so the two are one message.
                *earlier, prefill, reply = messages
                messages = [*earlier, reply | {"content": prefill["content"] + reply["content"]}]
            fields["messages"] = with_image_urls(messages, stored_image_path)
            fields["tools"] = self.sample.tools
            fields["chat_template_kwargs"] = self.sample.template_args
        fields["samples"] = []
        tree = self._tree.build()
        for start, end, fork, _ in tree.segments if self.turn_count else ():
            segment = {
                "input_ids": tree.ids[start:end].tolist(),
                "loss_mask": tree.mask[start:end].astype(int).tolist(),
            }
            fields["samples"].append({"fork": fork, **segment} if fork else segment)
        if not self.sample.messages and (keys := keys_in_ids(tree.ids)):
            fields["images"] = [stored_image_path(key) for key in keys]
        if self.cut_by:
            fields["cut"] = self.cut_by
        return fields

    def _add_turn(self, turn: Turn, message: Message | None, finished: bool) -> None:
        """Keep a new reply, note why it was cut if it was, and set the next prompt.

        `message` is the reply as a server parsed it. Without one, the reply's ids are decoded.
        `finished` is False if the reply was stopped, and it then loses any loop at its end.
        """
        chat = self.chat
        self.written_tokens += len(turn.reply)
        if not finished:
            is_at_sample_limit = len(turn.reply) >= self.reply_room
            cause = CUT_BY_SAMPLE_LIMIT if is_at_sample_limit else CUT_BY_REPLY_LIMIT
            if start := loop_start(turn.reply):
                cause = CUT_BY_LOOP
                turn = turn._replace(reply=turn.reply[:start])
                message = None
            elif is_repetitive(turn.reply):
                cause = CUT_BY_LOOP  # It stays whole, but is no reason to raise the limits.
            self.cut_by = self.cut_by or cause
        self._keep(turn)
        self.prompt = None
        if self.sample.messages:
            if self._steps.popleft().replaces:
                self.history.append(
                    message or chat.to_message(self.sample, turn.reply, turn.prompt)
                )
            self._advance_to_next_reply()
        elif self._text_prompts_left:
            prompt = [*turn.prompt, *turn.reply]
            if not finished:
                prompt += chat.end_token(self.sample)
            with self._ending_if_unusable():
                prompt += chat.encode_mid_text(self._text_prompts_left.pop(0))
                chat.check_prompt(prompt)
                self._set_prompt(prompt)

    def _keep(self, turn: Turn) -> None:
        self._tree.add(self._tree.branch_of_turn(*turn))
        self.turn_count += 1
        self.last_reply = list(turn.reply)

    @contextmanager
    def _ending_if_unusable(self) -> Iterator[None]:
        """End the conversation with its turns so far, if the next prompt cannot be used."""
        try:
            yield
        except UnusableRecord as error:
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
        messages = self.sample.messages
        while self._steps:
            step = self._steps[0]
            self.history += messages[len(self.history) : step.message_index]
            if step.is_written:
                with self._ending_if_unusable():
                    self._set_prompt(self.chat.prompt(self.sample, self.history))
                return
            self._steps.popleft()
            with suppress(UnusableRecord):  # A call that cannot be rebuilt is only context.
                with_call = [*self.history, messages[step.message_index]]
                turn = self.chat.turn(self.sample, with_call, finished=True)
                if len(turn.prompt) >= self._max_length:
                    self.cut_by = self.cut_by or CUT_BY_SAMPLE_LIMIT
                    return
                self._keep(turn)
        self.history += messages[len(self.history) :]


class DialogueShape(NamedTuple):
    """What is known of a conversation's size before its replies are regenerated."""

    # An estimate of its tokens outside the turns that will be trained.
    context_tokens: int = 0
    turn_count: int = 0
    # The tokens of its last prompt, after the recorded replies.
    longest_prompt: int = 0
    # How many replies in that prompt the target will replace, perhaps by longer ones.
    replaced_count: int = 0


def dialogue_shape(chat: ChatEncoder, sample: Sample, side_count: int = 0) -> DialogueShape:
    """Measure a conversation that is to get `side_count` side replies, at the cost of two prompts.

    Raises UnusableRecord if it gives the target nothing to answer.
    """
    sample = without_logged_facts(sample)
    first_length = len(first_prompt(chat, sample))
    messages = sample.messages
    if not messages:
        later_count = len(sample.text[2::2])
        return DialogueShape(first_length, 1 + later_count, first_length, later_count)
    indexes = trained_indexes(sample)
    if not indexes:
        raise UnusableRecord(ChatCause.NO_REPLY)
    *earlier, last = indexes
    if not earlier:
        return DialogueShape(first_length, 1 + side_count, first_length)

    try:
        (ids,) = chat.encode(chat.template.prompt(sample, messages[:last]))
        longest_prompt = min(len(ids), chat.max_length)
    except UnusableRecord:
        if all(has_tool_result(messages, index) for index in earlier):
            raise
        longest_prompt = first_length
    sizes = [_size_in_characters(chat, message) for message in messages[:last]]
    context_share = 1 - sum(sizes[index] for index in earlier) / sum(sizes)
    context_tokens = max(first_length, round(context_share * longest_prompt))
    replaced_count = sum(not has_tool_result(messages, index) for index in earlier)
    return DialogueShape(context_tokens, len(indexes) + side_count, longest_prompt, replaced_count)


def _size_in_characters(chat: ChatEncoder, message: Message) -> int:
    """Return the length of a message's text, with its images as text of as many tokens."""
    keys = marked_keys(message["content"])
    image_tokens = sum(chat.images.layout(key).image_tokens for key in keys)
    return 1 + len(message["content"]) + _USUAL_TOKEN_CHARACTERS * image_tokens


def _steps(sample: Sample, side_replies: Counter[int]) -> Iterator[_Step]:
    """Yield the turns of a conversation that will be trained, in order."""
    trained = set(trained_indexes(sample))
    for index in sorted(trained.union(side_replies)):
        yield from [_Step(index, is_written=True, replaces=False)] * side_replies[index]
        if index in trained:
            # The recorded tool result would not fit a new call, so the old call is trained.
            is_written = not has_tool_result(sample.messages, index)
            yield _Step(index, is_written, replaces=is_written)


def without_logged_facts(sample: Sample) -> Sample:
    """Drop the ids and counts that a server logged, which say nothing about new replies.

    The sample's replies then no longer count as the target's own. The prompt's ids stay if the
    sample has no messages to render a prompt from.
    """
    if not sample.served:
        return sample
    prompt_ids = () if sample.messages else sample.prompt_ids
    return replace(sample, served=False, prompt_ids=prompt_ids, reply_ids=(), reply_length=0)
