"""GPUs simulated on the CPU, so that the code for several takes its real paths.

Work is done at once, and each stream's records, waits, reads and writes go into a trace. `races`
then finds what real streams could have done in either order. Copies between devices and the reuse
of freed memory are modelled as PyTorch does them.
"""

import sys
import threading
import weakref
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from asyncdflash.runtime.executor import Executor

trace = []
here = threading.local()  # An executor thread's current device and streams.


@dataclass(eq=False)
class Stream:
    device: torch.device
    name: str = field(default_factory=lambda: threading.current_thread().name.partition("_")[0])

    def synchronize(self):
        Event().record(self).synchronize()


class Event:
    def __init__(self, **_):
        self.mark = None

    def record(self, stream=None):
        self.mark = SimpleNamespace(site=_site())
        trace.append(("record", stream or current_stream(), self.mark))
        return self

    def wait(self, stream):
        trace.append(("wait", stream, self.mark, f"{_site()} <- {self.mark.site}"))

    def synchronize(self):
        trace.append(("sync", here.host, self.mark, f"{_site()} <- {self.mark.site}"))

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1


@dataclass(eq=False)
class Block:
    """Memory on a GPU, which its `stream` reuses once it is freed; or the host's, for a copy."""

    index: int | None
    stream: Stream
    recorded: set = field(default_factory=set)


DEFAULT = [Stream(torch.device("cuda", index), "default") for index in range(8)]


def current_stream(device=None):
    index = here.index if device is None or device.index is None else device.index
    return here.streams.get(index, DEFAULT[index])


def set_device(device):
    here.index = device.index


def set_stream(stream):
    here.streams[stream.device.index], here.index = stream, stream.device.index


@contextmanager
def on_stream(stream):
    before = dict(here.streams), here.index
    set_stream(stream)
    yield
    here.streams, here.index = before


def _site():
    """Name the package's function that records or waits, looking past the runtime's wrappers."""
    frame = sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code
        if code.co_filename == __file__ and code.co_name in ("_copy", "__torch_dispatch__"):
            return "PyTorch"
        if code.co_name in ("wait_then_work", "run_collectives"):
            work = frame.f_locals.get("work") or frame.f_locals["collective"]
            return " ".join(x for x in (work.__name__, *work.__code__.co_names[:1]))
        own = "/asyncdflash/" in code.co_filename and not code.co_filename.endswith("/streams.py")
        if own and code.co_name != "turn":
            return code.co_qualname
    return "an executor"


def _block(tensor):
    return getattr(tensor.untyped_storage(), "block", None)


def _index(tensor):
    return block.index if (block := _block(tensor)) else None


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and not x.is_meta]


def _allocate(tensor, index, stream=None):
    block = tensor.untyped_storage().block = Block(
        index, stream or current_stream(DEFAULT[index].device)
    )
    weakref.finalize(tensor.untyped_storage(), trace.append, ("free", block.stream, block))


def _touch(stream, reads, writes, name):
    places = []
    for tensors, writing in ((reads, False), (writes, True)):
        for x in tensors:
            if (block := _block(x)) and x.numel():
                last = sum(
                    (size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)
                )
                first = x.storage_offset()
                places.append((block, first * x.itemsize, (first + last + 1) * x.itemsize, writing))
    trace.append(("work", stream, places, name))


def _copy(destination, source, non_blocking=False):
    """As ATen's Copy.cu: on the source's stream, between two barriers with the destination's."""
    to, start = _index(destination), _index(source)
    own, other = (
        current_stream(DEFAULT[x].device)
        for x in (to if start is None else start, start if to is None else to)
    )
    if own is not other:
        Event().record(other).wait(own)
    if to is None and non_blocking:
        _allocate(destination, None, own)
    _touch(own, [source], [destination], "copy")
    if own is not other:
        Event().record(own).wait(other)
    elif None in (to, start) and not non_blocking:
        own.synchronize()


class Kernels(TorchDispatchMode):
    """Notes what each operator reads and writes, and puts its results on its device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, given = func(*args, **(kwargs or {})), _tensors((args, kwargs))
        indexes = {_index(x) for x in given} - {None}
        if func is torch.ops.aten.copy_.default and indexes:
            _copy(*args)
            return result
        assert len(indexes) < 2, f"{func} has tensors on the GPUs {indexes}"
        index, inputs = next(iter(indexes), here.placing), {x.data_ptr() for x in given}
        if index is None:
            _touch(here.host, given * (not func.is_view), [], str(func))
            return result
        new = [x for x in _tensors(result) if not _block(x) and not func.is_view]
        new = [x for x in new if x.data_ptr() not in inputs or not x.numel()]
        for tensor in new:
            _allocate(tensor, index)
        if not func.is_view:
            values = dict(zip((x.name for x in func._schema.arguments), args, strict=False))
            written = [
                x.name for x in func._schema.arguments if x.alias_info and x.alias_info.is_write
            ]
            changed = _tensors([(values | (kwargs or {})).get(name) for name in written])
            changed = given if func.namespace == "c10d" else changed
            stream = current_stream(DEFAULT[index].device)
            _touch(stream, given, changed + new, str(func))
            if func.namespace == "c10d":
                trace.append(("group", stream, None, here.group))
            if func is torch.ops.aten._local_scalar_dense.default:
                stream.synchronize()
        return result


class Devices(TorchFunctionMode):
    """Has tensors tell of, and move between, the devices that they are said to be on."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        given, here.group = _tensors((args, kwargs)), kwargs.get("group", here.group)
        index = next((x for x in map(_index, given) if x is not None), None)
        if name == "__get__" and index is not None:
            said = {
                Tensor.device: DEFAULT[index].device,
                Tensor.is_cuda: True,
                Tensor.is_cpu: False,
            }
            return said[func.__self__] if func.__self__ in said else func(*args)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("tolist", "numpy"):
            assert name == "tolist" or index is None
            _touch(here.host, args[:1] * (index is None), [], name)
            return func(self._move(args[0], "cpu"))
        if name in ("to", "cpu", "as_tensor") and isinstance(args[0], Tensor):
            return self._move(*args, **kwargs | ({"device": "cpu"} if name == "cpu" else {}))
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None and name != "_parse_to":
            device = torch.device(kwargs["device"])
            index = self._place(device)
            kwargs["device"] = device if index is None else "cpu"
        here.placing, before = index, here.placing
        try:
            result = func(*args, **kwargs)
        finally:
            here.placing = before
        if "device" in kwargs and index is not None and not _block(result):
            _allocate(result, index)
        return result

    def _place(self, device):
        return None if device.type != "cuda" else current_stream(device).device.index

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        like = _tensors(args)
        index = _index(like[0]) if like else self._place(device) if device else _index(tensor)
        if tensor.is_meta or index == _index(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        moved = torch.empty(tensor.shape, dtype=dtype or tensor.dtype)
        if index is not None:
            _allocate(moved, index)
        return moved.copy_(tensor, non_blocking)


def simulate(monkeypatch, count=8):
    """From now on, executors find so many GPUs."""
    trace.clear()
    fakes = {
        "device_count": lambda: count,
        "Stream": Stream,
        "Event": Event,
        "current_stream": current_stream,
        "default_stream": lambda device: DEFAULT[device.index],
        "set_device": set_device,
        "set_stream": set_stream,
        "stream": on_stream,
        "mem_get_info": lambda device: (79 * 2**30, 80 * 2**30),
        "get_per_process_memory_fraction": lambda device: 1.0,
        "memory_reserved": lambda device: 0,
        "get_device_capability": lambda device=None: (7, 0),
        "get_device_name": lambda device=None: "simulated",
        "get_device_properties": lambda device: SimpleNamespace(total_memory=80 * 2**30),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    enter, leave = Executor._enter, Executor._leave
    load, new_group = (
        transformers.PreTrainedModel.from_pretrained.__func__,
        torch.distributed.new_group,
    )

    def entering(executor, others):
        here.streams, here.index, here.placing, here.host = {}, 0, None, Stream(torch.device("cpu"))
        here.modes, here.group = ExitStack(), None
        here.modes.enter_context(Kernels()), here.modes.enter_context(Devices())
        enter(executor, others)

    def leaving(executor):
        with here.modes:
            return leave(executor)

    def loading(cls, *args, device_map="cpu", **kwargs):
        places = device_map if isinstance(device_map, dict) else {"": device_map}
        loaded = load(cls, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        for path, device in places.items():
            model.get_submodule(path).to(device)
        return loaded

    monkeypatch.setattr(Tensor, "record_stream", lambda x, stream: _block(x).recorded.add(stream))
    monkeypatch.setattr(Executor, "_enter", entering)
    monkeypatch.setattr(Executor, "_leave", leaving)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(loading))
    monkeypatch.setattr(torch.distributed, "new_group", lambda **_: new_group(backend="gloo"))


def ordered(events, without=None):
    """Each piece of work and each freeing, with how far each stream is known to be before it.

    Between two "strict" marks, what the host has waited for orders nothing on the GPUs: how much
    that is differs from run to run. The waits of the site `without` are then left out.
    """
    clocks, marks, known, strict = defaultdict(dict), {}, {}, False

    def join(clock, other):
        clock.update({x: max(y, clock.get(x, 0)) for x, y in other.items()})

    seen = {}
    for kind, stream, *details in events:
        strict ^= kind == "strict"
        clock = clocks[stream]
        clock.setdefault(stream, 1)
        if seen.get(stream) is not known:
            join(clock, seen.__setitem__(stream, known) or known)
        if kind == "record":
            marks[id(details[0])] = dict(clock)
            clock[stream] += 1
        elif kind in ("wait", "sync") and not (strict and details[1] == without):
            join(clock, marks[id(details[0])])
            if kind == "sync" and not strict:
                join(known := dict(known), clock | {stream: 0})
        elif kind in ("work", "free"):
            yield kind, stream, details, clock


def races(events, without=None):
    """Pairs of accesses to the same memory, one of them a write, that nothing puts in order."""
    history = defaultdict(lambda: defaultdict(dict))
    for kind, stream, details, clock in ordered(events, without):
        block = details[0]
        places, name = details if kind == "work" else ([(block, 0, 2**62, True)], "reuse")
        for block, start, stop, writes in places:
            if kind == "free" and block.index is None:
                continue
            for other, earlier in history[block].items():
                if other is stream or (kind == "free" and other in block.recorded):
                    continue
                for (first, last, wrote), (time, before) in earlier.items():
                    clash = (writes or wrote) and first < stop and start < last
                    if clash and clock.get(other, 0) < time:
                        yield f"{name} by {stream} and {before} by {other}"
            history[block][stream][start, stop, writes] = clock[stream], name
