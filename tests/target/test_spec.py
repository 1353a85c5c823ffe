"""What is read of a target before its weights: sampling, template, tokenizer and model class."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import transformers

from asyncdflash.config.settings import Settings, TargetSettings
from asyncdflash.data.chat.encoder import ChatEncoder, Vocabulary
from asyncdflash.data.formats.sample import Sample
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.target.generation import read_generation_defaults
from asyncdflash.target.loading import FileUnavailable, LoadFault
from asyncdflash.target.spec import TargetSpec
from tests import tiny
from tests.data.kit import talk
from tests.refusals import refused

COMMIT = "a" * 40


@pytest.fixture
def folder(target_folder, tmp_path):
    return shutil.copytree(target_folder, tmp_path / "target")


@pytest.fixture
def multimodal(tmp_path):
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.SHAPE | {"model_type": "mistral"}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    return tiny.save_target(tmp_path / "seeing", config, transformers.AutoModelForImageTextToText)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def spec_of(model, **settings):
    return TargetSpec(TargetSettings(model=str(model), **settings))


def chat_of(model):
    spec = spec_of(model)
    vocabulary = Vocabulary(spec.vocab_size, spec.end_ids)
    return ChatEncoder(Settings(target=spec.settings), spec.tokenizer, vocabulary)


def prompt_of(model, tools=None):
    sample = Sample.from_messages(talk("w1"), tools)
    return chat_of(model).template.prompt(sample, sample.messages)


def test_a_generation_config_without_do_sample_samples(folder):
    edit(folder / "generation_config.json", temperature=1.0, top_p=0.95, frequency_penalty=0.2)
    expected = SamplingParams(1.0, top_p=0.95, frequency_penalty=0.2)
    assert SamplingParams.from_generation_config(spec_of(folder).generation, None) == expected


@pytest.mark.parametrize(
    ("text", "cause", "key"),
    [
        ('{"temperature": 0.7,}', LoadFault.BAD_JSON, "line 1"),
        ('{"top_p": 95}', LoadFault.BAD_CONFIG, "top_p"),
        ('{"temperature": "warm"}', LoadFault.BAD_CONFIG, "temperature"),
    ],
)
def test_a_broken_generation_config_is_refused(folder, text, cause, key):
    (folder / "generation_config.json").write_text(text)
    with refused("target.model", cause, ["generation_config.json", key]):
        spec_of(folder)


def test_without_a_generation_config_the_end_token_is_that_of_the_config(folder):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", eos_token_id=[5])
    assert spec_of(folder).end_ids == (5, 0)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A Hub on loopback, and a cache with all of org/tiny except its generation config."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status = server.status if "generation_config" in self.path else 404
            self.send_response(status)
            if status == 404 and not server.is_mirror:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *args):
            pass

    (folder / "generation_config.json").unlink()
    shutil.copytree(folder, tmp_path / "cache/models--org--tiny/snapshots" / COMMIT)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_mirror = False  # A mirror's 404 lacks the Hub's own header.
        url = f"http://127.0.0.1:{server.server_port}"
        constants = "huggingface_hub.constants"
        monkeypatch.setattr(f"{constants}.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(f"{constants}.HF_HUB_OFFLINE", False)
        monkeypatch.setattr(f"{constants}.ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(f"{constants}.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_hub_that_fails_is_not_taken_to_lack_the_generation_config(hub):
    def read():
        return read_generation_defaults("org/tiny", COMMIT, tiny.qwen3())

    hub.status = 503
    with pytest.raises(FileUnavailable, match=r"generation_config\.json") as raised:
        read()
    assert raised.value.cause is LoadFault.HUB_UNREACHABLE
    hub.status = 404
    hub.is_mirror = True
    assert read().eos_token_id == 0
    hub.is_mirror = False
    assert read().eos_token_id == 0


def test_the_template_of_chat_template_json_is_used(multimodal):
    (multimodal / "chat_template.jinja").unlink()
    (multimodal / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert prompt_of(multimodal) == "<user> w1 <end> <assistant> "


def test_as_in_vllm_the_processors_template_comes_first_unless_there_are_tools(multimodal):
    own = {"chat_template": f"w2 {tiny.TEMPLATE}"}
    (multimodal / "chat_template.json").write_text(json.dumps(own))
    assert prompt_of(multimodal) == "w2 <user> w1 <end> <assistant> "
    assert prompt_of(multimodal, [{"name": "look"}]) == "<user> w1 <end> <assistant> "


@pytest.mark.parametrize("trusted", [False, True])
def test_an_auto_map_without_a_model_leaves_transformers_own(multimodal, trusted):
    edit(multimodal / "config.json", auto_map={"AutoConfig": "own.OwnConfig"})
    target = tiny.load_target(multimodal, trust_remote_code=trusted)
    assert type(target.model) is transformers.Mistral3ForConditionalGeneration


def test_mistrals_own_tokenizer_gives_the_ids_of_mistral_common(tmp_path):
    mistral_common = pytest.importorskip("mistral_common")
    vocab_size = 5000  # Converting all 131,072 tokens would take seconds.
    shape = tiny.SHAPE | {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2}
    transformers.MistralConfig(**shape).save_pretrained(tmp_path)
    tekken = json.loads(
        (Path(mistral_common.__file__).parent / "data/tekken_240911.json").read_bytes()
    )
    tekken["config"] |= {"default_vocab_size": vocab_size, "num_vocab_tokens": vocab_size}
    del tekken["vocab"][vocab_size:]
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    messages = [{"role": "system", "content": "Be brief."}, *talk("Name a river.", "The Ebro.")]
    (tokens,) = chat_of(tmp_path).tokens(Sample.from_messages(messages))
    ids, mask = tokens.ids, tokens.mask
    reference = transformers.MistralCommonBackend.from_pretrained(tmp_path)
    assert ids[~mask].tolist() == reference.apply_chat_template(messages[:2])["input_ids"]
    assert ids[mask].tolist() == [*reference.encode("The Ebro.", add_special_tokens=False), 2]


@pytest.mark.parametrize("name", ["m.GGUF", "gguf-only", "with-config", "llama3.2:3b"])
def test_a_gguf_or_ollama_model_is_refused_as_such(folder, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (folder / "model.safetensors").unlink()
    folder.rename("with-config")
    Path("gguf-only").mkdir()
    for file in ("m.GGUF", "gguf-only/m.gguf", "with-config/m.gguf"):
        Path(file).touch()
    with refused("target.model", LoadFault.GGUF):
        spec_of(name)
