"""From a Sample to tokens, through the target's own template: each turn as a server sees it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from asyncdflash.data.store import Tokens, short_hash
from asyncdflash.errors import InputError
from asyncdflash.sample import Message, Sample, is_blank, with_text_arguments
from asyncdflash.settings import Settings

NO_REPLY = "no reply to train on"

# For a base model: the prompt is continued as it stands.
_PLAIN = (
    "{% for m in messages %}{{ m.content }}"
    "{{ {'system': '\\n\\n', 'assistant': eos_token}.get(m.role, '') }}{% endfor %}"
)
# Stand-ins for a message's parts, which show where a template puts them.
_CONTENT, _THOUGHT = "\ue000content\ue000", "\ue000thought\ue000"
_ASKED, _PROBE = {"role": "user", "content": "?"}, {"role": "assistant", "content": _CONTENT}


@dataclass(frozen=True)
class Vocabulary:
    """The rows of the target's embedding, and the ids that end a reply."""

    size: int
    end_ids: tuple[int, ...]


class Turn(NamedTuple):
    """What a server feeds the target, and what the target writes."""

    prompt: Sequence[int]
    reply: Sequence[int]


class Chat:
    """The target's tokenizer and template. Several threads may use one."""

    def __init__(self, settings: Settings, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.longest = settings.data.longest_sample
        self.args = settings.data.template_args
        self._marks = lru_cache(64)(self._find_marks)
        # This call also clears the tokenizer's own padding and truncation, after which encoding
        # changes nothing in it, and threads can share it.
        starts = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.start = tokenizer.bos_token if starts else ""
        self.has_template = bool(settings.data.chat_template or tokenizer.chat_template)
        self._template = None if self.has_template else "{{ bos_token }}" * starts + _PLAIN
        try:
            if file := settings.data.chat_template:
                self._template = file.read_text(encoding="utf-8-sig")
            # Some vision-language templates show content only if it comes as a list of parts.
            question = [_ASKED | {"content": _CONTENT}]
            self._wants_parts = False
            self._wants_parts = _CONTENT not in self._render(Sample(), question)
            if _CONTENT not in self._render(Sample(), question):
                raise InputError("the template leaves the user's turn out")
        except (OSError, ValueError) as error:
            raise InputError(f"data.chat_template or data.template_args: {error}") from error

    @cached_property
    def digests(self) -> dict[str, str]:
        """Tell one tokenizer, and one template, from another."""
        pieces = self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))
        parts = {"tokenizer": pieces, "template": self._template or self.tokenizer.chat_template}
        return {name: f"{short_hash(json.dumps(x).encode()):016x}" for name, x in parts.items()}

    def tokens(self, sample: Sample) -> list[Tokens]:
        """The sample's trained turns, in as few samples as can be. InputError names the cause."""
        return self.measure(sample)[0]

    def measure(self, sample: Sample) -> tuple[list[Tokens], bool]:
        """As `tokens`, and whether anything was cut."""
        samples, cut = self.fit(self._whole(sample))
        if samples:
            return samples, cut
        raise InputError(self._too_long if cut else NO_REPLY)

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

    def prompt(self, sample: Sample, history: Sequence[Message]) -> list[int]:
        """The serving prompt after `history`. InputError if it leaves no room for a reply."""
        return self._with_room(self.encode(self._render(sample, history, prompt=True))[0])

    def opening(self, sample: Sample) -> list[int]:
        """The prompt of a text or of ready tokens. One that is all reply gives its first words."""
        ids, mask = next(iter(self._whole(sample)), ((), ()))
        start = mask.index(1) if 1 in mask else len(ids)
        if start <= 1 < len(ids):
            start = min(len(ids) // 2, self.longest // 2, 64)
        return self._with_room(list(ids[:start]))

    def turn(self, sample: Sample, messages: Sequence[Message], finished: bool) -> Turn:
        """The last of `messages` as the target would have written it after the others."""
        *history, message = messages
        before = self._render(sample, history, prompt=True)
        after = self._render(sample, messages)
        if not after.startswith(before) and "reasoning_content" in message:
            # The prompt has closed the reasoning already, as when thinking is turned off.
            after = self._render(sample, [*history, message | {"reasoning_content": None}])
        prompt, whole = self.encode(before, after)
        if after.startswith(before):
            reply = self.continuation(prompt, whole, after[len(before) :])
        else:
            reply = whole[self._reply_start(sample, history, prompt, whole) :]
        words = self._until_end(reply)
        end = reply[len(words) :][:1] or self._next_role(message)
        return Turn(prompt, words + end * finished)

    def continuation(self, prompt: list[int], whole: list[int], reply: str) -> list[int]:
        """The ids of `reply`, given those of the prompt alone and of both together."""
        if whole[: len(prompt)] == prompt:
            return whole[len(prompt) :]
        # One token spans the seam, which a model cannot write. The reply is encoded behind a
        # neutral character, because at a text's start some tokenizers add a space.
        lead, led = self.encode("\ue000", "\ue000" + reply)
        return led[len(lead) :] if led[: len(lead)] == lead else self.encode(reply)[0]

    def message(self, sample: Sample, reply: Sequence[int]) -> Message:
        """A generated reply as a client would send it back, with its reasoning set apart."""
        text = self.decode(self._until_end(reply))
        lead, opener, closer, tail = self._marks(json.dumps(sample.template_args))
        text = text.removesuffix(tail)
        if closer and (closer in text or (opener and text.lstrip().startswith(opener))):
            thought, _, content = text.lstrip().removeprefix(opener).partition(closer)
            return _PROBE | {"content": content.lstrip(), "reasoning_content": thought.strip()}
        return _PROBE | {"content": text.removeprefix(lead)}

    def _find_marks(self, arguments: str) -> tuple[str, str, str, str]:
        """What the template puts before a reply, around its reasoning, and after it."""
        sample = Sample(template_args=json.loads(arguments))
        before = self._render(sample, [_ASKED], prompt=True)
        plain, thinking = (
            self._render(sample, [_ASKED, _PROBE | extra]).removeprefix(before)
            for extra in ({}, {"reasoning_content": _THOUGHT})
        )
        lead, _, tail = plain.partition(_CONTENT)
        opener, _, rest = thinking.partition(_THOUGHT)
        tail = self.decode(self._until_end(self.encode(tail)[0]))
        return lead, opener.strip(), rest.partition(_CONTENT)[0].strip(), tail

    def user_start(self) -> tuple[list[int], tuple[int, ...]]:
        """The template up to a user's first word, and the ids that end the user's turn."""
        text = self._render(Sample(), [_ASKED | {"content": _CONTENT}], prompt=True)
        before, _, after = text.partition(_CONTENT)
        start, end = self.encode(before, after.lstrip())
        marks = [token for token in end[:1] if token in self.tokenizer.added_tokens_decoder]
        return start or list(self.vocabulary.end_ids[:1]), (*self.vocabulary.end_ids, *marks)

    def encode(self, *texts: str) -> list[list[int]]:
        """The ids of each text. Those of a huge one end somewhere past the longest sample."""
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        enough = 16 * self.longest + 1024
        heads = self.tokenizer([text[:enough] for text in texts], **options)["input_ids"]
        return [
            self.tokenizer(text, **options)["input_ids"]
            if len(text) > enough and len(ids) < self.longest + 64
            else ids
            for text, ids in zip(texts, heads, strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    @property
    def _too_long(self) -> str:
        return f"no room for a reply within data.max_length ({self.longest} tokens)"

    def _until_end(self, ids: Sequence[int]) -> list[int]:
        ends = [ids.index(end) for end in self.vocabulary.end_ids if end in ids]
        return list(ids[: min(ends, default=None)])

    def _with_room(self, prompt: list[int]) -> list[int]:
        if not prompt:
            raise InputError("no prompt")
        if len(prompt) + 2 > self.longest:
            raise InputError(self._too_long)
        return list(self._known(prompt))

    def _known(self, ids: Sequence[int]) -> Sequence[int]:
        if min(ids) < 0 or max(ids) >= self.vocabulary.size:
            raise InputError(f"a token id outside the target's {self.vocabulary.size} tokens")
        return ids

    def _whole(self, sample: Sample) -> Sequence[Sequence[Sequence[int]]]:
        """The sample's (ids, mask) pairs, before any cut."""
        if sample.text:
            before, reply = self.start + sample.text[0].removeprefix(self.start), sample.text[1]
            reply = reply.removeprefix(self.start)
            prompt, whole = self.encode(before, before + reply)
            return join([Turn(prompt, self.continuation(prompt, whole, reply))])
        return sample.tokens or join(self._turns(sample))

    def _turns(self, sample: Sample) -> Iterator[Turn]:
        messages = sample.messages
        for i in range(sample.first_reply, len(messages)):
            if messages[i]["role"] == "assistant" and not is_blank(messages[i]):
                finished = sample.finished or i + 1 < len(messages)
                yield (turn := self.turn(sample, messages[: i + 1], finished))
                if len(turn.prompt) > self.longest:
                    return

    def _render(self, sample: Sample, messages: Sequence[Message], prompt: bool = False) -> str:
        turns = [{key: x for key, x in message.items() if x is not None} for message in messages]
        for turn in turns:
            if "reasoning_content" in turn:  # Templates know it by either name.
                turn["thinking"] = turn["reasoning_content"]
            if self._wants_parts:
                turn["content"] = [{"type": "text", "text": turn["content"]}]

        def render(turns: list[Message]) -> Any:
            # Our own arguments are all named, so that a logged request cannot replace one.
            return self.tokenizer.apply_chat_template(
                turns,
                tools=list(sample.tools) or None,
                chat_template=self._template,
                add_generation_prompt=prompt,
                tokenize=False,
                **{**self.args, **sample.template_args},
            )

        try:
            try:
                text: str = render(turns)
            except TypeError:  # DeepSeek's templates take a call's arguments only as text.
                text = render(list(map(with_text_arguments, turns)))
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("not UTF-8 text") from error
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template refuses it: {str(error)[:160]}") from error
        return text

    def _reply_start(
        self, sample: Sample, history: list[Message], prompt: list[int], whole: list[int]
    ) -> int:
        """Where the reply starts in a finished turn that does not begin with its own prompt."""
        asked, probed = self.encode(*(self._render(sample, history + m) for m in ([], [_PROBE])))
        shared = _shared(prompt, whole)
        if shared >= _shared(prompt, asked) and len(asked) < len(prompt):
            return shared  # They part in the turn's header: the prompt may open the reasoning.
        return _shared(probed, whole)  # The template rewrote an earlier turn.

    def _next_role(self, message: Message) -> list[int]:
        """Where a template closes no turn, the target ends one by opening the next."""
        role = "tool" if "tool_calls" in message else "user"
        try:
            text = self._render(Sample(), [_ASKED, _PROBE, {"role": role, "content": "?"}])
        except InputError:
            return []
        following = self.encode(text.partition(_CONTENT)[2].lstrip())[0][:1]
        return [token for token in following if token in self.vocabulary.end_ids]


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


def _shared(a: list[int], b: list[int]) -> int:
    """The length of the common prefix."""
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
