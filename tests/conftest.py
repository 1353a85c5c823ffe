import gc
import os

import pytest
import torch

from tests import tiny


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    # Each full collection would otherwise walk all that torch and transformers have imported.
    gc.collect()
    gc.freeze()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")
    config.addinivalue_line("markers", "plots: its reports have their plots")
    config.addinivalue_line("markers", "rehearsed: its jobs begin with the rehearsal")
    # The models are tiny, and threads that wait for one another only slow them down.
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def no_fsync():
    """Do not wait for the disk. Only a power cut could tell the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def no_plots(request):
    """Draw no plots unless a test is marked `plots`: they take a third of a tiny job's time."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("plots"):
            patch.setattr("asyncdflash.report.page._picture", lambda draw: "")
        yield


@pytest.fixture(autouse=True)
def no_rehearsal(request):
    """Rehearse no job unless a test is marked `rehearsed`: that takes a fifth of a tiny job."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("rehearsed"):
            patch.setattr("asyncdflash.run.rehearsal._run_stages", lambda spec, config: None)
        yield


@pytest.fixture
def as_rtx_4090(monkeypatch):
    """Choose the kernels and tiles of an RTX 4090, whichever GPU runs them."""
    monkeypatch.setattr("asyncdflash.ops.gpu.major_capability", lambda device: 8)
    monkeypatch.setattr("asyncdflash.ops.gpu.shared_memory_bytes", lambda device: 101_376)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    """A tiny random Qwen3."""
    return tiny.save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory):
    return tiny.save_prompts(tmp_path_factory.mktemp("data") / "prompts.jsonl")


@pytest.fixture
def make_settings(target_folder, prompts_file, tmp_path):
    """Settings for a whole tiny job; keywords are merged into its sections."""

    def make(**changes):
        return tiny.settings(target_folder, prompts_file, **{"output": tmp_path / "run", **changes})

    return make


@pytest.fixture(scope="session")
def tokens_file(tmp_path_factory):
    return tiny.save_tokens(tmp_path_factory.mktemp("data") / "tokens.jsonl")
