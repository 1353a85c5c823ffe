"""Short ways to use the data with a target that takes images, and has no weights."""

from functools import cache
from tempfile import TemporaryDirectory

import transformers

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder, Vocabulary
from asyncdflash.data.images.library import Images
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.preparation import prepare
from tests.images import add_processor


@cache
def image_target(family="qwen3_vl", template=None):
    """A folder with a config and a processor, and its tokenizer."""
    folder = TemporaryDirectory()
    model_type = "idefics3" if family == "smolvlm" else family
    tokenizer = add_processor(folder.name, family, template)
    vocabulary = tokenizer.get_vocab()
    token = next(filter(None, map(vocabulary.get, ("<|image_pad|>", "<|image|>", "<image>"))))
    transformers.AutoConfig.for_model(model_type, image_token_id=token).save_pretrained(folder.name)
    return folder, tokenizer


def vocabulary_for(settings, tokenizer):
    return Vocabulary(len(tokenizer), (0,), images=Images(settings.target, settings.data))


def image_chat(family="qwen3_vl", template=None, server=False, **data):
    folder, tokenizer = image_target(family, template)
    target = {"model": folder.name} | ({"server": ["http://127.0.0.1:1"]} if server else {})
    settings = Settings(target=target, data=data)
    return ChatEncoder(settings, tokenizer, vocabulary_for(settings, tokenizer))


def own_processor(chat):
    """transformers' processor itself."""
    return chat.images.processor._processor


def configure(output, *paths, data=None, **sections):
    data = {"path": [str(path) for path in paths], **(data or {})}
    return Settings(target={"model": image_target()[0].name}, output=output, data=data, **sections)


def load(settings, **options):
    _, tokenizer = image_target()
    folder = settings.output / "data"
    list(prepare(settings, tokenizer, vocabulary_for(settings, tokenizer), folder, **options))
    # Another process would open it so, knowing nothing.
    return Corpus(settings, tokenizer, vocabulary_for(settings, tokenizer), folder)
