"""From a record of any known shape to a Sample. Each record is judged alone."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from asyncdflash.errors import InputError
from asyncdflash.sample import Sample
from asyncdflash.settings import DataSettings

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
_REPLIES = ("completion", "output", "response", "answer", "solution")


def columns(record: Any) -> dict[str, Any]:
    """A record's values by their names in lower case. A bare text or list gets a name."""
    if not isinstance(record, dict):
        return {"messages" if isinstance(record, list) else "prompt": record}
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def to_sample(row: dict[str, Any], settings: DataSettings, tokenizer: str) -> Sample:
    """Recognise a record, or raise InputError. `tokenizer` is the digest of the target's."""
    prompt = _first(row, settings.prompt_column)
    if prompt is None:
        if "made_with" in row and "samples" in row:
            return _regenerated(row, tokenizer)
        if "request" in row and settings.reply_column is None:
            return Sample.from_completion(row["request"], row.get("response"))
        if "input_ids" in row:
            if "loss_mask" not in row:
                raise InputError("input_ids without loss_mask")
            return Sample.from_tokens(row["input_ids"], row["loss_mask"])
        if chat := _first(row, *_CHATS):
            return _conversation(row, row[chat], settings, ())
        if isinstance(row.get("turns"), list):
            turns = [turn for text in row["turns"] for turn in _pair(text, "")]
            return _conversation(row, turns, settings, ())
        prompt = _first(row, *_PROMPTS)
    if prompt is not None and not isinstance(row[prompt], dict):
        return _conversation(row, _question(row, prompt), settings, _REPLIES)
    if isinstance(row.get("text"), str):
        return Sample(text=("", row["text"]))
    raise InputError(
        f"an unknown shape (columns: {listed(row)}); name the columns with data.prompt_column "
        "and data.reply_column"
    )


def listed(names: Iterable[str]) -> str:
    """Some column names, for a message."""
    return ", ".join(repr(name[:30]) for name in islice(names, 20)) or "none"


def _first(row: dict[str, Any], *names: str | None) -> str | None:
    """The first of these columns that has a value or, failing that, is there."""
    present = [name.strip().lower() for name in names if name and name.strip().lower() in row]
    return max(present, key=lambda name: row[name] != "", default=None)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value
    )


def _pair(prompt: Any, reply: Any) -> list[Any]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _question(row: dict[str, Any], column: str) -> Any:
    prompt = row[column]
    if _is_chat(prompt):
        return prompt
    # An instruction is about its input, and a question about its context.
    about = [row.get(name) for name in ("input", "context") if name != column]
    if column in ("instruction", "question") and isinstance(prompt, str):
        prompt = "\n\n".join([prompt, *(x for x in about if isinstance(x, str) and x.strip())])
    history = row.get("history")
    earlier = history if isinstance(history, list) else []
    pairs = [pair for pair in earlier if isinstance(pair, list) and len(pair) == 2]
    return [*(turn for pair in pairs for turn in _pair(*pair)), {"role": "user", "content": prompt}]


def _conversation(
    row: dict[str, Any], turns: Any, settings: DataSettings, replies: tuple[str, ...]
) -> Sample:
    if isinstance(turns, list) and (
        column := _first(row, settings.reply_column) or _first(row, *replies)
    ):
        reply = row[column]
        turns = turns + (reply if _is_chat(reply) else [{"role": "assistant", "content": reply}])
    args = row.get("chat_template_kwargs") or None
    sample = Sample.from_messages(turns, row.get("tools"), args)
    system = row.get("system") or row.get("system_prompt")
    if isinstance(system, str) and sample.messages[0]["role"] != "system":
        return replace(sample, messages=[{"role": "system", "content": system}, *sample.messages])
    return sample


def _regenerated(row: dict[str, Any], tokenizer: str) -> Sample:
    """A line of replies.jsonl. For another tokenizer its ids mean nothing, but its text does."""
    try:
        if row["version"] != 1:
            raise InputError("replies in a format of another version of asyncdflash")
        sample = Sample()
        if "messages" in row:
            args = row["chat_template_kwargs"]
            sample = Sample.from_messages(row["messages"], row["tools"], args)
        if row["made_with"]["tokenizer"] == tokenizer:
            ready = [Sample.from_tokens(**tokens).tokens[0] for tokens in row["samples"]]
            return replace(sample, tokens=ready, served=True)
    except (KeyError, TypeError) as error:
        raise InputError("a malformed line of replies.jsonl") from error
    if not sample.messages:
        raise InputError("token ids of another tokenizer")
    return sample
