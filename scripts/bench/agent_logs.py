"""Synthetic traffic of an agent, in random words that are one token each."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

Messages = list[dict[str, str]]

SYSTEM_PROMPT_TOKENS = 1500
TASK_TOKENS = 40


class Agent:
    """A writer of conversations, which all have one system prompt."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._rng = np.random.default_rng(0)
        # In a byte-level BPE, "Ġ" is the space before a word.
        self._words = sorted(
            token[1:]
            for token in tokenizer.get_vocab()
            if token.startswith("Ġ") and token[1:].isascii() and token[1:].isalpha()
        )
        self._system_prompt = self._text(SYSTEM_PROMPT_TOKENS)

    def conversation(self, turns: int, reply_tokens: int, result_tokens: int) -> Messages:
        """Return a task and `turns` replies. Between two replies stands a tool's result."""
        messages = [{"role": "system", "content": self._system_prompt}]
        for turn in range(turns):
            question = self._text(result_tokens if turn else TASK_TOKENS)
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": self._text(reply_tokens)})
        return messages

    def conversation_of(self, tokens: int, reply_tokens: int, result_tokens: int) -> Messages:
        """Return a conversation of exactly so many tokens. Its last result makes up the rest."""
        turns = (tokens - SYSTEM_PROMPT_TOKENS) // (reply_tokens + result_tokens + TASK_TOKENS)
        messages = self.conversation(turns, reply_tokens, result_tokens)
        missing = tokens - len(self.token_ids(messages))
        messages[-2]["content"] += " " + self._text(missing)
        return messages

    def token_ids(self, messages: Messages) -> list[int]:
        """Return the tokens of a conversation, up to the end token of its last reply."""
        ids = self._tokenizer.apply_chat_template(messages, return_dict=False)
        return ids[: len(ids) - ids[::-1].index(self._tokenizer.eos_token_id)]

    def _text(self, tokens: int) -> str:
        indexes = self._rng.integers(len(self._words), size=tokens)
        return " ".join(self._words[index] for index in indexes)


def requests_of(messages: Messages) -> Iterator[Messages]:
    """Yield the conversation up to each of its replies, as a server would have seen it."""
    for end, message in enumerate(messages, start=1):
        if message["role"] == "assistant":
            yield messages[:end]


def log_record(messages: Messages) -> dict[str, Any]:
    """Return the line of an OpenAI-compatible server's log for a conversation's last reply."""
    *prompt, reply = messages
    choice = {"index": 0, "message": reply, "finish_reason": "stop"}
    return {
        "request": {"model": "agent", "messages": prompt},
        "response": {"object": "chat.completion", "choices": [choice]},
    }


def write_records(file: Path, records: Iterable[dict[str, Any]]) -> Path:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file
