"""From a Sample to tokens: each reply as the target wrote it, after its serving prompt."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.abridging import abridge, transplant
from asyncdflash.data.chat.caches import BoundedCache, prompt_hashes
from asyncdflash.data.chat.causes import LOG_IDS_OR_REGENERATE, ChatCause
from asyncdflash.data.chat.delimiters import Delimiters, find_delimiters
from asyncdflash.data.chat.image_tokenizer import ImageTokenizer, decode_with_images
from asyncdflash.data.chat.limits import long_limits, longest_sample
from asyncdflash.data.chat.reply_text import ReplyTexts, rebuild_reply
from asyncdflash.data.chat.template import (
    ANSWER_MARKER,
    PROBE_ANSWER,
    PROBE_QUESTION,
    QUESTION_MARKER,
    Template,
)
from asyncdflash.data.chat.text_encoder import Ids, TextEncoder
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.image_marks import without_marks
from asyncdflash.data.formats.messages import Message, is_blank, is_trained_reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.images.library import Images
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.data.store.tree import Branch, Tokens, TreeBuilder
from asyncdflash.errors import UnusableRecord
from asyncdflash.target.image_ids import has_images

# A reply teaches something only if it has a token to draft from (an anchor) and one to predict.
MIN_REPLY_TOKENS = 2

# Of a raw text with no prompt, at most this many first tokens serve as the prompt.
_MAX_OPENING_TOKENS = 64
# The end of a prompt that is decoded to see whether it opens or closes the reasoning.
_PROMPT_END_TOKENS = 32
# Few texts have more characters for each token, so the rest of a huge text need not be encoded.
_CHARACTERS_PER_TOKEN = 16
# The last tokens of a truncated text may differ from those of the whole text.
_TRUNCATION_MARGIN_TOKENS = 64
# Logged ids must spell this many first words of the logged text, from its first characters.
_COMPARED_WORDS = 4
_COMPARED_CHARACTERS = 80
# A logged reply is refused if the server counted over twice its tokens, plus this many.
_COUNT_MARGIN_TOKENS = 16
_TURN_CACHE_BYTES = 128 << 20


@dataclass(frozen=True)
class Vocabulary:
    """What tokenising needs to know of the target, beyond its tokenizer."""

    # The number of rows in the target's embedding.
    size: int
    # The tokens that end a reply.
    end_ids: tuple[int, ...]
    # The target's context length. With 0, a sample's default limit is `DEFAULT_MAX_SAMPLE_TOKENS`.
    context_length: int = 0
    # The job's images, or None if the target takes only text.
    images: Images | None = field(default=None, compare=False)


class Turn(NamedTuple):
    """The token ids that a server feeds the target, and those that the target writes."""

    prompt: Sequence[int]
    reply: Sequence[int]


class ChatEncoder:
    """The target's tokenizer and chat template. Several threads may share one.

    A method that cannot use a sample raises `UnusableRecord`.
    """

    def __init__(self, settings: Settings, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        # The most tokens on a path of a sample.
        self.max_length = longest_sample(settings, vocabulary.context_length)
        # The start of a raw text from which its stored keys are made, whatever its length.
        self.keyed_length = long_limits(settings, self.max_length).sample
        # This call also clears the tokenizer's own padding and truncation, after which encoding
        # changes nothing in it, and threads can share it.
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.bos_text = tokenizer.bos_token if adds_bos else ""
        self._fast_tokenizer = getattr(tokenizer, "backend_tokenizer", None)
        self._text_encoder = TextEncoder(tokenizer, vocabulary.end_ids)
        self._branches_by_turn: BoundedCache[Branch] = BoundedCache(_TURN_CACHE_BYTES)
        self._image_tokenizer = ImageTokenizer(settings, vocabulary.images)
        # Why the job takes no images, or None if it does.
        self.image_refusal = self._image_tokenizer.refusal
        template = Template(settings.data, tokenizer, adds_bos, self._image_tokenizer.placeholder)
        self.template = template
        self._end_ids_by_text = {self.decode([token]): token for token in vocabulary.end_ids}
        self._end_ids_by_text.pop("", None)
        self._delimiters_for = lru_cache(64)(
            lambda args_json: find_delimiters(template, json.loads(args_json))
        )

    @cached_property
    def digests(self) -> dict[str, str]:
        """Return a hash of the tokenizer's vocabulary, and one of the template's source."""
        pieces = self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))
        contents = {"tokenizer": pieces, "template": self.template.text}
        return {
            name: f"{short_hash(json.dumps(content).encode()):016x}"
            for name, content in contents.items()
        }

    @property
    def images(self) -> Images:
        """The job's images. Raises UnusableRecord, which says why, if it cannot take any."""
        return self._image_tokenizer.images

    def finding_images_in(self, folder: ImageFolder) -> AbstractContextManager[None]:
        """Return a context within which images are looked for in this folder too."""
        images = self.vocabulary.images
        return images.attached(folder) if images else nullcontext()

    def with_checked_images(self, sample: Sample) -> Sample:
        """See that all of a sample's images can be used, and give their ids to its ready tokens."""
        return self._image_tokenizer.checked(sample)

    def delimiters(self, sample: Sample) -> Delimiters:
        """Return the template's delimiters under this sample's template arguments."""
        args = sample.template_args
        return self._delimiters_for(json.dumps(dict(args), default=str) if args else "{}")

    def tokens(self, sample: Sample) -> list[Tokens]:
        """Tokenise the sample's trained turns, into as few training sequences as possible."""
        sequences, _ = self.tokens_and_cut(sample)
        return sequences

    def tokens_and_cut(self, sample: Sample) -> tuple[list[Tokens], bool]:
        """Tokenise the sample into sequences without branches, and say whether any was cut."""
        tree, is_cut = self.tree_and_cut(sample)
        return list(tree.trained_sequences()), is_cut

    def tree_and_cut(self, sample: Sample) -> tuple[Tokens, bool]:
        """Tokenise the sample's trained turns, and say whether the length limit cut any.

        The tree branches where the template rewrites past turns, as by dropping their reasoning.
        """
        if sample.tokens:
            builder = self.ready_tree(sample.tokens, sample.forks)
        elif sample.text:
            builder = self._text_tree(sample)
        else:
            builder = self._chat_tree(sample)
        tree = builder.build()
        if tree.has_anchor:
            return tree, builder.is_cut
        raise self._no_room_error() if builder.is_cut else UnusableRecord(ChatCause.NO_REPLY)

    def ready_tree(
        self, pairs: Sequence[Sequence[Sequence[int]]], forks: Sequence[int]
    ) -> TreeBuilder:
        """Lay out (ids, loss mask) pairs within the length limit. `forks` is as in `Sample`."""
        builder = TreeBuilder(self.max_length)
        for (ids, loss_mask), fork in zip(pairs, forks or repeat(0), strict=False):
            self._check_in_vocabulary(ids)
            branch = Branch(fork, np.array(ids, np.int32), np.array(loss_mask, bool))
            if has_images(branch.ids[branch.mask]):
                raise UnusableRecord(ImageCause.IN_REPLY)
            builder.add(branch)
        return builder

    def unrendered_keys(self, sample: Sample) -> tuple[str, ...]:
        """Return which of tool_calls and reasoning_content the replies have and the template drops.

        The user is told that those keys were ignored.
        """
        delimiters = self.delimiters(sample)
        if sample.tokens or sample.reply_ids:
            return ()
        unrendered = []
        if not delimiters.shows_tool_calls:
            unrendered.append("tool_calls")
        if not delimiters.closer or delimiters.prompt_closes_reasoning(delimiters.prefill):
            unrendered.append("reasoning_content")
        replies = sample.messages[sample.first_reply :]
        return tuple(key for key in unrendered if any(key in reply for reply in replies))

    def prompt(self, sample: Sample, history: Sequence[Message]) -> list[int]:
        """Return the ids of the serving prompt after `history`, if a reply fits behind it."""
        (ids,) = self.encode(self.template.prompt(sample, history))
        self.check_prompt(ids)
        return ids

    def first_prompt_ids(self, sample: Sample) -> list[int]:
        """Return the first prompt's ids, for a sample that is raw text or is already tokenised.

        A sample that is all reply gives its first tokens as the prompt.
        """
        if sample.tokens:
            ids, loss_mask = sample.tokens[0]
        else:
            unlogged = replace(sample, reply_ids=(), served=False)
            first = next(self._text_tree(unlogged).build().sequences())
            ids, loss_mask = first.ids.tolist(), first.mask.tolist()
        prompt_length = loss_mask.index(1) if 1 in loss_mask else len(ids)
        if prompt_length <= 1 < len(ids):  # At most the BOS token comes before the reply.
            prompt_length = min(len(ids) // 2, self.max_length // 2, _MAX_OPENING_TOKENS)
        prompt = list(ids[:prompt_length])
        self.check_prompt(prompt)
        return prompt

    def turn(self, sample: Sample, messages: Sequence[Message], finished: bool) -> Turn:
        """Tokenise the last of `messages` as the target would have written it after the others.

        Token ids that a server logged are used in preference to its text. Only a `finished` reply,
        which no length limit stopped, gets an end token.
        """
        *history, message = messages
        prompt_text = self.template.prompt(sample, history)
        delimiters = self.delimiters(sample)
        logged_prompt = self._image_tokenizer.logged_prompt(sample.prompt_ids, prompt_text)
        if sample.reply_ids:
            prompt = logged_prompt or self.encode(prompt_text)[0]
            return Turn(prompt, self.logged_reply_ids(sample, message, finished))

        message = message | {"content": self._without_end_token(message["content"])}
        if any(self.split_at_end_token(str(value))[1] for value in message.values()):
            raise UnusableRecord(ChatCause.QUOTES_END_TOKEN, LOG_IDS_OR_REGENERATE)
        continues_prefill = sample.prefilled and len(history) == sample.first_reply
        if not continues_prefill:
            texts = rebuild_reply(
                delimiters,
                prompt_text,
                message,
                finished=finished,
                served=sample.served,
                render_with=lambda last: self.template.render(sample, [*history, last]),
            )
        elif message.keys() & {"reasoning_content", "tool_calls"}:
            raise UnusableRecord(ChatCause.SPLIT_CONTINUATION, LOG_IDS_OR_REGENERATE)
        else:
            texts = ReplyTexts([message["content"] + (delimiters.tail if finished else "")])
        turn = self._likeliest_turn(sample, prompt_text, texts, message, finished)

        if logged_prompt:
            questions = [earlier["content"] for earlier in history if earlier["role"] == "user"]
            self._check_ids_spell(logged_prompt, without_marks(questions[-1] if questions else ""))
            return Turn(logged_prompt, turn.reply)
        return turn

    def branch(self, builder: TreeBuilder, turn: Turn) -> Branch:
        """Return the branch that would add a turn to a tree, unless it has an unknown token."""
        try:
            branch = builder.branch_of_turn(*turn)
        except OverflowError as error:
            raise self._unknown_token_error() from error
        self._check_in_vocabulary(branch.ids.tolist())
        return branch

    def logged_reply_ids(self, sample: Sample, message: Message, finished: bool) -> list[int]:
        """Return the reply's ids as a server gave them, with the end token that some leave out."""
        ids = list(sample.reply_ids)
        if has_images(ids):
            raise self._unknown_token_error()
        self._check_ids_spell(ids, message.get("reasoning_content") or message["content"])
        if finished and ids[-1] not in self.vocabulary.end_ids:
            ids += self.end_token(sample)
        return ids

    def encode_turn(self, prompt_text: str, reply_text: str) -> Turn:
        """Encode a prompt, and a reply as the model would write it after that prompt."""
        prompt, together = self._encode(prompt_text, prompt_text + reply_text)
        if together[: len(prompt)] == prompt:
            return Turn(prompt, together[len(prompt) :].tolist())
        # One token spans the end of the prompt and the start of the reply, which no model writes.
        return Turn(prompt, self.encode_mid_text(reply_text))

    def end_token(self, sample: Sample) -> list[int]:
        """Return the token with which the target ends an answer, as a list of at most one id."""
        delimiters = self.delimiters(sample)
        for text_after_answer in (delimiters.tail, delimiters.next_turn):
            _, end_ids = self.split_at_end_token(text_after_answer)
            if end_ids:
                return end_ids
        return list(self.vocabulary.end_ids[:1])

    def split_at_end_token(self, text: str) -> tuple[str, list[int]]:
        """Return the text before the first end token, and that token's id in a list, or else []."""
        found = [
            (text.index(end_text), token)
            for end_text, token in self._end_ids_by_text.items()
            if end_text in text
        ]
        if not found:
            return text, []
        position, token = min(found)
        return text[:position], [token]

    def to_message(
        self, sample: Sample, reply: Sequence[int], prompt: Sequence[int] | None = None
    ) -> Message:
        """Decode a generated reply as a client would send it back, with its reasoning set apart.

        The end of `prompt`, if given, shows whether the reply starts inside the reasoning.
        """
        delimiters = self.delimiters(sample)
        end_positions = [reply.index(token) for token in self.vocabulary.end_ids if token in reply]
        text = self.decode(reply[: min(end_positions, default=None)])
        tail_before_end, _ = self.split_at_end_token(delimiters.tail)
        text = text.removesuffix(tail_before_end)
        prompt_end = delimiters.prefill
        if prompt and delimiters.opener:
            prompt_end = self.decode(prompt[-_PROMPT_END_TOKENS:])
        reasoning, answer = delimiters.split_reply(prompt_end, text)
        if reasoning is None:
            return {"role": "assistant", "content": (answer or "").removeprefix(delimiters.lead)}
        return {
            "role": "assistant",
            "content": (answer or "").lstrip(),
            "reasoning_content": reasoning.strip(),
        }

    def user_turn_start(self) -> tuple[list[int], tuple[int, ...]]:
        """Return the template's ids up to a user's first word, and the ids that end a user's turn.

        Fed those first ids, the target invents a prompt, for `data.self_prompts`.
        """
        prompt = self.template.prompt(Sample(), [PROBE_QUESTION])
        before_question, _, after_question = prompt.partition(QUESTION_MARKER)
        start_ids, following_ids = self.encode(before_question, after_question.lstrip())
        stop_ids = self.vocabulary.end_ids
        if following_ids and following_ids[0] in self.tokenizer.added_tokens_decoder:
            stop_ids = (*stop_ids, following_ids[0])
        return start_ids or list(self.vocabulary.end_ids[:1]), stop_ids

    def encode(self, *texts: str) -> list[list[int]]:
        """Return the ids of each text. Those of a huge text may stop anywhere past `max_length`."""
        return [ids.tolist() for ids in self._encode(*texts)]

    def encode_mid_text(self, text: str) -> list[int]:
        """Encode a text that follows another, without the space that some tokenizers put first."""
        filler = "\ue000"  # A private-use character, which is unlikely to merge with the text.
        filler_ids, ids = self.encode(filler, filler + text)
        if ids[: len(filler_ids)] == filler_ids:
            return ids[len(filler_ids) :]
        return self.encode(text)[0]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, special tokens included, and a word for each image."""
        if has_images(ids):
            return decode_with_images(ids, self.decode)
        if self._fast_tokenizer:
            return str(self._fast_tokenizer.decode(list(ids), skip_special_tokens=False))
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def check_prompt(self, prompt: Sequence[int]) -> None:
        """Refuse a prompt that is empty, leaves no room for a reply, or has an unknown token."""
        if not prompt:
            raise UnusableRecord(ChatCause.NO_PROMPT)
        if len(prompt) + MIN_REPLY_TOKENS > self.max_length:
            raise self._no_room_error()
        self._check_in_vocabulary(prompt)

    def _encode(self, *texts: str) -> list[Ids]:
        return self._image_tokenizer.encode(texts, self._encode_text)

    def _encode_text(self, texts: Sequence[str]) -> list[Ids]:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:
            raise UnusableRecord(ChatCause.NOT_UTF8) from error
        enough_tokens = self.max_length + _TRUNCATION_MARGIN_TOKENS
        enough_characters = _CHARACTERS_PER_TOKEN * enough_tokens
        encoded = self._text_encoder.encode([text[:enough_characters] for text in texts])
        for number, text in enumerate(texts):
            if len(text) > enough_characters and len(encoded[number]) < enough_tokens:
                (encoded[number],) = self._text_encoder.encode([text])
        return encoded

    def _no_room_error(self) -> UnusableRecord:
        return UnusableRecord(ChatCause.NO_ROOM, f"{self.max_length} tokens")

    def _unknown_token_error(self) -> UnusableRecord:
        return UnusableRecord(ChatCause.UNKNOWN_TOKEN, f"{self.vocabulary.size} tokens")

    def _check_in_vocabulary(self, ids: Sequence[int]) -> None:
        size = self.vocabulary.size
        if min(ids, default=0) < 0:
            raise self._unknown_token_error()
        if max(ids, default=0) >= size and not self._image_tokenizer.are_whole_images(ids, size):
            raise self._unknown_token_error()

    def _check_ids_spell(self, ids: Sequence[int], logged_text: str) -> None:
        """Refuse logged ids as another tokenizer's if they lack the first words of their text."""
        self._check_in_vocabulary(ids)
        decoded = self.decode(ids)
        words = logged_text[:_COMPARED_CHARACTERS].replace("\ufffd", " ").split()
        whole_words = words[:-1]  # The last word may have been cut.
        if not all(word in decoded for word in whole_words[:_COMPARED_WORDS]):
            raise UnusableRecord(ChatCause.OTHER_TOKENIZER)

    def _without_end_token(self, text: str) -> str:
        """Remove the end token that some logs show as text at the end of a reply."""
        stripped = text.rstrip()
        for end_text in self._end_ids_by_text:
            if stripped.endswith(end_text):
                return stripped.removesuffix(end_text)
        return text

    def _text_tree(self, sample: Sample) -> TreeBuilder:
        """Tokenise each (prompt, reply) pair of a raw text, to which no template is applied."""
        builder = TreeBuilder(self.max_length)
        text_so_far = self.bos_text
        for prompt_text, reply_text in zip(sample.text[::2], sample.text[1::2], strict=True):
            text_so_far += prompt_text.removeprefix(self.bos_text)
            reply_text = reply_text.removeprefix(self.bos_text)
            prompt, reply = self.encode_turn(text_so_far, reply_text)
            lacks_end_token = reply_text == self._without_end_token(reply_text)
            if sample.reply_ids:
                reply = self.logged_reply_ids(sample, {"content": reply_text}, sample.finished)
            elif sample.served and sample.finished and lacks_end_token:
                reply = [*reply, *self.end_token(sample)]
            builder.add(self.branch(builder, Turn(sample.prompt_ids or prompt, reply)))
            text_so_far += reply_text
        return builder

    def _chat_tree(self, sample: Sample, may_abridge: bool = True) -> TreeBuilder:
        """Tokenise each trained reply of a conversation, until a prompt passes the length limit.

        A turn is not tokenised again if another record has had it, after the same turns.

        A long conversation's turns are abridged, except the last. Each run of those ends with a
        check against the whole conversation. If that fails, the work is redone without abridging.
        """
        messages = sample.messages
        indexes = [
            index
            for index, message in enumerate(messages[sample.first_reply :], sample.first_reply)
            if is_trained_reply(message) and (sample.reply_ids or not is_blank(message))
        ]
        hashes = prompt_hashes(sample) if len(indexes) > 1 and not sample.served else None
        may_abridge &= not (sample.served or sample.prefilled)
        builder = TreeBuilder(self.max_length)
        new_branches = {}
        previous = -1
        previous_is_abridged = False
        for index in indexes:
            finished = sample.finished or index + 1 < len(messages)
            key = (hashes[index + 1], previous, finished) if hashes else None
            known = self._branches_by_turn.get(key)
            abridged = None
            if may_abridge and not known and indexes[0] < index < indexes[-1]:
                abridged = self._abridged_branch(builder, sample, previous, index)
            if previous_is_abridged and not abridged:
                whole = self.turn(sample, messages[: previous + 1], finished=True)
                if not np.array_equal(builder.path, np.concatenate(whole)):
                    return self._chat_tree(sample, may_abridge=False)
            branch = known or abridged
            if not branch:
                branch = self.branch(builder, self.turn(sample, messages[: index + 1], finished))
            if key and not known:
                new_branches[key] = branch
            builder.add(branch)
            previous = index
            previous_is_abridged = bool(abridged)
            if branch.prompt_length > self.max_length:
                break
        for key, branch in new_branches.items():
            self._branches_by_turn.put(key, branch, branch.ids.nbytes + branch.mask.nbytes)
        return builder

    def _abridged_branch(
        self, builder: TreeBuilder, sample: Sample, previous: int, index: int
    ) -> Branch | None:
        """Return the branch of the reply at `index`, from the conversation without its middle.

        `builder` ends with the reply at `previous`. The result is None if the turn must be rendered
        whole, as must the one whose prompt passes the length limit.
        """
        messages = abridge(sample.messages, previous, index)
        if messages is None:
            return None
        short = TreeBuilder()
        try:
            previous_turn = self.turn(sample, messages[: previous - index], finished=True)
            short.add(short.branch_of_turn(*previous_turn))
            short_branch = self.branch(short, self.turn(sample, messages, finished=True))
        except UnusableRecord:
            return None
        branch = transplant(short_branch, short.path, builder.path)
        return branch if branch and branch.prompt_length <= self.max_length else None

    def _likeliest_turn(
        self, sample: Sample, prompt_text: str, texts: ReplyTexts, message: Message, finished: bool
    ) -> Turn:
        """Tokenise the candidate for the reply's text that has as many tokens as a server logged.

        If none has, the first is taken. The record is refused instead if it is from a log and
        `texts` has a `doubt`, or if the server counted far more tokens than that candidate has.
        """

        def tokenise(text: str) -> Turn:
            words, end_ids = self.split_at_end_token(text)
            prompt, reply = self.encode_turn(prompt_text, words)
            if finished:
                reply = [*reply, *(end_ids or self._next_role_token(message))]
            return Turn(prompt, reply)

        logged_length = sample.reply_length  # 0 if the server gave no count
        first = tokenise(texts.candidates[0])
        if logged_length == len(first.reply):
            return first
        if logged_length:
            for text in texts.candidates[1:]:
                turn = tokenise(text)
                if logged_length == len(turn.reply):
                    return turn
        if sample.served and texts.doubt:
            raise texts.doubt
        is_whole = len(first.prompt) + len(first.reply) < self.max_length
        if is_whole and logged_length > 2 * len(first.reply) + _COUNT_MARGIN_TOKENS:
            raise UnusableRecord(ChatCause.UNLOGGED_TOKENS, LOG_IDS_OR_REGENERATE)
        return first

    def _next_role_token(self, message: Message) -> list[int]:
        """Return the end token that opens the turn after `message`, in a list, or else [].

        Some templates, such as GLM's, close no turn: the target ends one by opening the next.
        """
        following = self.delimiters(Sample()).next_turn
        if "tool_calls" in message:
            tool_result = {"role": "tool", "content": QUESTION_MARKER}
            rendered = self.template.probe([PROBE_QUESTION, PROBE_ANSWER, tool_result])
            following = rendered.partition(ANSWER_MARKER)[2]
        words, end_ids = self.split_at_end_token(following)
        return [] if words.strip() else end_ids
