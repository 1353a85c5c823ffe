"""A small byte-level tokenizer that can wear any chat template, and short ways to use the data."""

import json
import re
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder, Vocabulary
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.preparation import prepare

CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ hint }}{% endif %}"
)
_MARK = re.compile(r"<[/|\uff5c]?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]+\]")
_ENDS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>", "<|return|>", "<|call|>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|END_OF_TURN_TOKEN|>", "<|tool_response>"),
    *("<|endoftext|>", "<|observation|>"),
)


def stock(name):
    """A template as a model's makers ship it, from trl's collection."""
    trl = find_spec("trl") or pytest.skip("trl is not installed")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@cache
def target(template=CHATML, ends=_ENDS):
    """A tokenizer and its Vocabulary. It merges line breaks, as real ones do across a seam."""
    merges = [("Ċ", "Ċ"), ("t", "h"), ("Ġ", "th"), ("e", "r"), ("i", "n")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", *ends, *_MARK.findall(template or "")}))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return tokenizer, Vocabulary(len(tokenizer), tuple(tokenizer.convert_tokens_to_ids(list(ends))))


def chat(template=CHATML, **data):
    return _new_chat(template, **data) if data else _shared_chat(template)


@cache
def _shared_chat(template):
    return _new_chat(template)


def _new_chat(template, **data):
    return ChatEncoder(Settings(target={"model": "tiny"}, data=data), *target(template))


def runs(chat, tokens):
    """A sample as text, with « and » around what is trained."""
    edges = [0, *(i for i in range(1, len(tokens.ids)) if tokens.mask[i] != tokens.mask[i - 1])]
    parts = zip(edges, [*edges[1:], None], strict=True)
    texts = [(chat.decode(tokens.ids[a:b].tolist()), tokens.mask[a]) for a, b in parts]
    return "".join(f"«{text}»" if trained else text for text, trained in texts)


def talk(*texts):
    """Turns of the user and the assistant, one after the other."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def configure(folder, *paths, data=None, **sections):
    data = {"path": [str(path) for path in paths], **(data or {})}
    return Settings(**{"target": {"model": "tiny"}, **sections}, output=folder / "run", data=data)


def load(settings, template=CHATML, frozen=False, context=0):
    folder, (tokenizer, vocabulary) = settings.output / "data", target(template)
    vocabulary = replace(vocabulary, context_length=context)
    list(prepare(settings, tokenizer, vocabulary, folder, frozen=frozen))
    return Corpus(settings, tokenizer, vocabulary, folder)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def dumped(folder, *paths, **data):
    """What `check --dump` writes for these files."""
    load(configure(folder, *paths, data=data)).dump(folder / "dump.out")
    return [json.loads(line) for line in (folder / "dump.out").read_text().splitlines()]
