"""Conversations in which a model edits files that it was shown earlier, often long before.

A file is one function of Python's standard library. Each turn shows some new files, and asks for a
small edit to any file so far. The reply is the whole edited file, so nearly all of it is a copy.
"""

import ast
import os
import random
import sysconfig
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from agent_logs import Messages
from transformers import PreTrainedTokenizerBase

TURNS = 5
# The most tokens in a conversation.
CONTEXT = 8192
MIN_FILE_TOKENS = 190
MAX_FILE_TOKENS = 310
# One module in this many is kept for the held-out conversations.
_HELD_OUT_EVERY = 5
# The turns before the last show at most this share of the files. A conversation's five records then
# have under three times its tokens.
_EARLY_SHARE = 0.75
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_INSTRUCTIONS = "You are a coding assistant. You answer with the whole edited file, and no more."


class File(NamedTuple):
    function: str
    text: str

    @property
    def name(self) -> str:
        return f"{self.function}.py"

    def shown(self) -> str:
        return f"File {self.name}:\n```python\n{self.text}\n```\n\n"

    def request(self) -> str:
        return (
            f"In {self.name}, rename the function `{self.function}` to `{self.function}_v2`. "
            "Change nothing else, and show the whole file."
        )

    def edited(self) -> str:
        text = self.text.replace(f"def {self.function}(", f"def {self.function}_v2(", 1)
        return f"```python\n{text}\n```"


class Turn(NamedTuple):
    """A request's token ids, with all of its history, and those of the right reply."""

    prompt: list[int]
    reply: list[int]
    # The tokens from the edited file's start to the reply's: how far back the model copies from.
    distance: int


class EditingTask:
    """A writer of such conversations. Held-out ones have no function of the others."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._trained: list[File] = []
        self._held_out: list[File] = []
        names = set()
        library = Path(sysconfig.get_path("stdlib"))
        for number, module in enumerate(_modules(library)):
            files = self._trained if number % _HELD_OUT_EVERY else self._held_out
            for file in _functions(module):
                if file.function not in names and self._has_right_size(file):
                    names.add(file.function)
                    files.append(file)
        # These make the system prompt long enough to stay in the KV cache during training.
        self._examples = self._trained.pop().shown() + self._trained.pop().shown()

    def conversation(self, seed: int, max_tokens: int, held_out: bool = False) -> list[Turn]:
        """Return the turns of a conversation that has as many files as fit in `max_tokens`."""
        rng = random.Random(f"{held_out}-{seed}")
        pool = self._held_out if held_out else self._trained
        files = rng.sample(pool, max_tokens // MAX_FILE_TOKENS)
        while True:
            messages, edited = self._messages(files, rng)
            ids = self._tokenizer.apply_chat_template(messages, return_dict=False)
            if len(ids) <= max_tokens:
                break
            files.pop()
        ends = [end for end, token in enumerate(ids, 1) if token == self._tokenizer.eos_token_id]
        turns = []
        # The system prompt ends first, and then each question and each reply.
        for number, (file, reply_end) in enumerate(zip(edited, ends[2::2], strict=True)):
            prompt = self._tokenizer.apply_chat_template(
                messages[: 2 * number + 2], add_generation_prompt=True, tokenize=False
            )
            since_file = prompt[prompt.rindex(file.shown()) :]
            reply_start = reply_end - 1 - self._count(file.edited())
            turns.append(
                Turn(ids[:reply_start], ids[reply_start:reply_end], self._count(since_file))
            )
        return turns

    def with_request_number(self, prompt: list[int], number: int) -> list[int]:
        """Return the prompt with another number at its start, so that it shares no prefix."""
        opening = self._tokenizer.apply_chat_template([self._system(number)], return_dict=False)
        return opening + prompt[len(opening) :]

    def _messages(self, files: list[File], rng: random.Random) -> tuple[Messages, list[File]]:
        """Deal the files out to the turns. Return the messages, and the file that each edits."""
        early = range(1, int(_EARLY_SHARE * len(files)))
        cuts = [0, *sorted(rng.sample(early, TURNS - 1)), len(files)]
        messages = [self._system(0)]
        edited: list[File] = []
        for start, stop in pairwise(cuts):
            unedited = [file for file in files[:stop] if file not in edited]
            # It is the older of two, so that many lie far back.
            file = min(rng.choices(unedited, k=2), key=files.index)
            edited.append(file)
            new_files = "".join(new.shown() for new in files[start:stop])
            messages.append({"role": "user", "content": new_files + file.request()})
            messages.append({"role": "assistant", "content": file.edited()})
        return messages, edited

    def _system(self, request_number: int) -> dict[str, str]:
        text = f"Request {request_number:06}. {_INSTRUCTIONS} This is the project's style:\n\n"
        return {"role": "system", "content": text + self._examples.strip()}

    def _has_right_size(self, file: File) -> bool:
        is_plausible = 2 * MIN_FILE_TOKENS < len(file.text) < 6 * MAX_FILE_TOKENS
        return is_plausible and MIN_FILE_TOKENS <= self._count(file.text) <= MAX_FILE_TOKENS

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))


def _modules(library: Path) -> Iterator[str]:
    """Yield the source of each module in the library, but for tests and those not in ASCII."""
    for folder, subfolders, names in os.walk(library):
        subfolders[:] = sorted(set(subfolders) - _NOT_THE_LIBRARY)
        for name in sorted(names):
            if name.endswith(".py") and (source := Path(folder, name).read_bytes()).isascii():
                yield source.decode()


def _functions(module: str) -> Iterator[File]:
    """Yield a module's functions and methods, except special ones such as `__init__`."""
    lines = module.split("\n")
    for node in ast.walk(ast.parse(module)):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
            text = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))
            yield File(node.name, text)
