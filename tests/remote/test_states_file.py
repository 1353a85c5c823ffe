import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from asyncdflash.remote import states_file
from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.states_file import StatesFile
from asyncdflash.remote.states_folders import StatesFolders

IDS = list(range(7))


def write(path, dtype=torch.float32):
    states = torch.randn(len(IDS), 3, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    save_file({"hidden_states": states, "token_ids": torch.tensor(IDS)}, path)
    return states


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_it_reads_what_safetensors_wrote(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(states_file, "_CHUNK_BYTES", 200)
    states = write(path := tmp_path / "a.safetensors", dtype)
    assert torch.equal(StatesFile(path, IDS).read(), states)


def test_a_file_that_is_cut_anywhere_is_a_fault(tmp_path):
    write(path := tmp_path / "a.safetensors")
    for size in range(path.stat().st_size - 1, -1, -7):
        os.truncate(path, size)
        with pytest.raises(Fault):
            StatesFile(path, IDS).read()


@pytest.mark.parametrize("shape", [b"[7,2,8]", b"[7,9,8]", b"[7,0,8]", b"[7, 24]"])
def test_a_shape_that_the_bytes_do_not_have_is_a_fault(tmp_path, shape):
    write(path := tmp_path / "a.safetensors")
    path.write_bytes(path.read_bytes().replace(b"[7,3,8]", shape))
    with pytest.raises(Fault) as raised:
        StatesFile(path, IDS)
    assert raised.value.cause is FaultCause.FILE_DAMAGED


def test_a_path_that_is_not_the_requests_is_not_deleted(tmp_path):
    save_file({"weight": torch.ones(1)}, path := tmp_path / "model.safetensors")
    folders = StatesFolders()
    with pytest.raises(Fault) as raised:
        folders.take(path, folders.new_request_id(), IDS)
    assert raised.value.cause is FaultCause.FILE_DAMAGED
    folders.close()
    assert list(tmp_path.iterdir()) == [path]


def test_only_what_a_dead_client_of_ours_left_is_swept(tmp_path):
    def leave(client_id):
        paths = {tmp_path / f"cmpl-{client_id}-5-0.safetensors{end}" for end in ("", ".lock")}
        for path in paths:
            path.touch()
        return paths

    def client():
        folders = StatesFolders()
        request = folders.new_request_id()
        write(path := tmp_path / f"cmpl-{request}-0.safetensors")
        folders.take(path, request, IDS).close()
        return folders, request.rpartition("-")[0]

    living, client_id = client()
    crashed = tmp_path / "asyncdflash-0123456789ab.owner"
    kept = leave(client_id) | leave("0123456789abcdef") | {tmp_path / f"{client_id}.owner"}
    crash = "import fcntl, os, sys; fcntl.flock(f := open(sys.argv[1], 'w'), 2); os._exit(9)"
    subprocess.run([sys.executable, "-S", "-c", crash, crashed], check=False)
    leave(crashed.stem)
    for old in leave("asyncdflash-aaaaaaaaaaaa"):  # Written long ago, after its client had ended.
        os.utime(old, (0, 0))
    client()[0].close()
    assert set(tmp_path.iterdir()) == kept
    living.close()
    assert set(tmp_path.iterdir()) == leave("0123456789abcdef")
