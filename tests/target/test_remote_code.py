"""No kernel from the Hub and no code of a model's own runs without `target.trust_remote_code`."""

import base64
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from asyncdflash.config.settings import TargetSettings
from asyncdflash.engine.request import Request
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.loading import LoadFault, loading
from asyncdflash.target.model import Target
from asyncdflash.target.spec import TargetSpec
from tests import tiny
from tests.decoding import finish, make_engine
from tests.families import CONFIGS
from tests.forward import pack, probed
from tests.refusals import refused

kernels = pytest.importorskip("kernels")


@pytest.fixture
def fetched(monkeypatch):
    """What transformers asked for, on a machine that it takes for a GPU's."""
    asked = []

    def fetch(name, *args, **kwargs):
        asked.append(name)

    monkeypatch.setattr(kernels, "get_kernel", fetch)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", lambda *a, **k: fetch("layers"))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    return asked


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"_attn_implementation": "flash_attention_2", "experts_implementation": "sonicmoe"},
    ],
)
def test_loading_swaps_no_hub_kernel_into_the_layers(
    target_folder, tmp_path, fetched, trusted, changes
):
    folder = with_config(target_folder, tmp_path / "target", **changes)
    spec = TargetSpec(TargetSettings(model=folder, trust_remote_code=trusted))
    target = Target(spec, [torch.device("cpu")], torch.float32)
    assert fetched == []
    assert not target.model.use_kernels
    assert target.model.config._attn_implementation == "sdpa"
    assert "USE_HUB_KERNELS" not in os.environ


def test_transformers_alone_would_swap_them_in(target_folder, fetched):
    transformers.AutoModelForCausalLM.from_pretrained(target_folder, use_kernels=True)
    assert fetched == ["layers"]


def test_a_library_cannot_fetch_a_kernel_while_we_load_but_the_host_can(fetched):
    refusal = refused(
        "target.model", LoadFault.NEEDS_TRUST, ["ours/kernel", "target.trust_remote_code"]
    )
    with refusal, loading("target.model", "name"), ThreadPoolExecutor(1) as host:
        host.submit(hub_kernels.get_kernel, "hosts/kernel").result()
        kernels.get_kernel("ours/kernel")
    with loading("target.model", "name", trust_remote_code=True):
        hub_kernels.get_kernel("trusted/kernel")
    kernels.get_kernel("later/kernel")
    assert fetched == ["hosts/kernel", "trusted/kernel", "later/kernel"]


def test_a_format_that_runs_on_hub_kernels_needs_trust(target_folder, tmp_path, fetched):
    scheme = {"quant_method": "eetq"}
    folder = with_config(target_folder, tmp_path / "target", quantization_config=scheme)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("asyncdflash.target.spec.check_runnable", lambda *args, **kwargs: True)
        with refused("target.model", LoadFault.NEEDS_TRUST, ["eetq", "target.trust_remote_code"]):
            TargetSpec(TargetSettings(model=folder))
        assert TargetSpec(TargetSettings(model=folder, trust_remote_code=True)).quantised


OWN_TOKENIZER = """
from transformers import PreTrainedTokenizerFast

class OwnTokenizer(PreTrainedTokenizerFast):
    vocab_files_names = {"tokenizer_file": "words.json"}
"""


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """Laid out as Kimi-K2.5: its tokenizer is its own code, and so is a model that cannot load."""
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(
        text_config=CONFIGS["deepseek-v3"]().to_dict(),
        vision_config=vision | {"intermediate_size": 32, "pos_emb_height": 2, "pos_emb_width": 2},
        projection_hidden_size=32,
        tie_word_embeddings=False,
    )
    folder = tmp_path_factory.mktemp("kimi")
    tiny.save_target(folder, config, transformers.AutoModelForImageTextToText)
    own_classes = {"AutoConfig": "broken.Config", "AutoModelForCausalLM": "broken.Model"}
    tiny.edit_config(
        folder,
        architectures=["KimiK25ForConditionalGeneration"],
        auto_map=own_classes,
        text_config=config.text_config.to_dict()
        | {"model_type": "kimi_k2", "auto_map": own_classes},
    )
    (folder / "broken.py").write_text("raise RuntimeError('written for an older transformers')")
    (folder / "own.py").write_text(OWN_TOKENIZER)
    (folder / "tokenizer.json").rename(folder / "words.json")
    # transformers would read this with a generic pattern, and split text as Kimi does not.
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tiktoken.model").write_text("".join(ranks))
    file = folder / "tokenizer_config.json"
    own = {
        "tokenizer_class": "OwnTokenizer",
        "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]},
    }
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    return folder


def test_a_tokenizer_that_is_the_models_own_code_needs_trust(kimi):
    with refused("target.model", LoadFault.NEEDS_TRUST, ["target.trust_remote_code"]):
        TargetSpec(TargetSettings(model=str(kimi)))


@torch.no_grad()
def test_a_family_that_transformers_has_runs_on_its_code_even_with_trust(kimi):
    target = tiny.load_target(kimi, trust_remote_code=True)
    assert type(target.spec.tokenizer).__name__ == "OwnTokenizer"
    reference = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(kimi)
    samples = [tiny.random_sample(length, 5, length) for length in (23, 17)]
    ids = [torch.from_numpy(sample.ids)[None].long() for sample in samples]
    assert probed(target).packs
    packed = TapModel(target, probed(target), (1,), flex=False).hidden_states(pack(samples)[0])
    alone = [reference(x, output_hidden_states=True).hidden_states[2][0] for x in ids]
    torch.testing.assert_close(packed[:40], torch.cat(alone), atol=2e-4, rtol=0)
    (request,) = finish(make_engine(target), [Request(ids[0][0].tolist(), 5, (0,))])
    assert (
        request.prompt + request.reply == reference.generate(ids[0], max_new_tokens=5)[0].tolist()
    )


@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "Own"])
def test_own_code_runs_only_for_an_architecture_of_its_own(architecture, target_folder, tmp_path):
    changes = {"architectures": [architecture], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    folder = with_config(target_folder, tmp_path / "target", **changes)
    code = "import transformers\nclass Own(transformers.Qwen3ForCausalLM): pass\n"
    (tmp_path / "target/own.py").write_text(code)
    assert type(tiny.load_target(folder, trust_remote_code=True).model).__name__ == architecture
