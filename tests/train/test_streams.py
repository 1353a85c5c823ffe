"""Whole runs on eight simulated GPUs: their streams keep order, and by no needless wait."""

from itertools import islice

import anyio
import pytest

from asyncdflash.train.trainer import Trainer
from tests import tiny
from tests.processes import launched
from tests.simulated_gpus import ordered, races, simulate, trace
from tests.states_server import StatesServer

GPUS = [f"cuda:{index}" for index in range(8)]
# The target's settings, and the drafters' devices.
LAYOUTS = {
    "3+5": ({"devices": GPUS[:3]}, GPUS[3:]),
    "split, under torchrun": ({"devices": GPUS[:4], "split": 2}, GPUS[4:]),
    "from a server": ({"devices": None}, GPUS[7:]),
}


@pytest.fixture(scope="module")
def runs(target_folder, tokens_file, tmp_path_factory):
    """Each layout's trace, after its losses have been compared with the CPU's."""

    def losses(target, drafters):
        settings = tiny.settings(
            target_folder,
            tokens_file,
            tmp_path_factory.mktemp("run"),
            target=target,
            drafter={"devices": drafters, "layers": 1, "taps": [1, 3], "variant": "dflash"},
            train={"steps": 2, "batch_tokens": 6 * 96, "optimizer": "adamw"},
            runtime={"graphs": "eager"},
        )
        return tiny.losses(anyio.run(tiny.run, settings, 2))

    async def marked(trainer, run=Trainer.run):
        trace.append(("strict", None))
        await run(trainer)
        trace.append(("strict", None))

    expected, traces = losses({}, ["cpu"]), {}
    with StatesServer(target_folder, tmp_path_factory.mktemp("states"), (2, 4, 6)) as server:
        for name, (target, drafters) in LAYOUTS.items():
            with pytest.MonkeyPatch.context() as patch:
                simulate(patch)
                patch.setattr(Trainer, "run", marked)
                patch.setattr("asyncdflash.train.data_parallel.BUCKET_SIZE", 2**12)
                if "torchrun" in name:
                    launched(patch)
                served = {"server": [server.url] * ("server" in name)}
                assert losses(target | served, drafters) == pytest.approx(expected, abs=1e-4)
            traces[name] = list(trace)
    return traces


def steps_of(events):
    first, last = (place for place, event in enumerate(events) if event[0] == "strict")
    return events[first:last]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_two_streams_race(runs, layout):
    assert list(islice(races(runs[layout]), 5)) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_but_loading_goes_through_a_default_stream(runs, layout):
    """Transformers loads on those. The host waits for them, and they only free the weights then."""
    default = [x for x in runs[layout] if x[1] and x[1].name == "default" and x[0] != "free"]
    for stream in {x[1] for x in default}:
        own = [x for x in default if x[1] is stream]
        ends = [x for x in own if x[0] == "record" and x[2].site == "_on_default_streams"]
        assert ends == own[-1:]
    assert bool(default) == ("server" not in layout)


def test_without_any_one_of_the_waits_two_streams_race(runs):
    """Each is named by the code that waits, and the code that recorded the event."""
    waits = {
        name: {x[3] for x in steps_of(events) if x[0] in ("wait", "sync")}
        for name, events in runs.items()
    }
    ours = {site for site in set().union(*waits.values()) if not site.startswith("PyTorch")}
    assert len(ours) >= 17
    needless = [
        site
        for site in ours
        if not any(any(races(runs[name], site)) for name in runs if site in waits[name])
    ]
    assert needless == []


def test_a_process_group_drives_one_gpu(runs):
    groups = {(x[3], x[1].device.index) for x in runs["split, under torchrun"] if x[0] == "group"}
    assert sorted(index for _, index in groups) == [4, 5, 6, 7]
    assert len({group for group, _ in groups}) == 4


def test_the_sum_between_processes_begins_during_the_backward_pass(runs):
    """Each GPU's first collective of a step waits for less than its drafter has queued."""
    events, ahead, queued = runs["split, under torchrun"], {}, {}
    begun = next(place for place, event in enumerate(events) if event[0] == "strict")
    first = next(x for x in events[begun:] if x[0] == "work")[2]
    stepping = False
    for kind, stream, details, clock in ordered(events):
        stepping |= details[0] is first
        if stepping and kind == "work" and "backward" in details[1]:
            queued[stream] = clock[stream]
        elif stepping and kind == "work" and details[1].startswith("c10d.reduce"):
            ahead.setdefault(stream, all(clock[x] < time for x, time in queued.items()))
    assert len(queued) == 4
    assert sum(ahead.values()) >= 3  # The shard of the first layer is complete only at the end.
