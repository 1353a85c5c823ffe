"""Compile the default kernels for other GPUs than this machine's, and check that each fits.

    python scripts/verify/kernel_fit.py [--arch sm89 sm120] [--only attention]

It needs Triton, and no GPU. Our kernels go through their own launch code, and FlexAttention through
Inductor, so the tiles are those that a run on that GPU would choose. A kernel fits if it needs no
more shared memory than a block may have. The exit status is 1 if one does not.

Inductor's elementwise kernels, cuBLAS and flash-linear-attention fit themselves to the GPU, and are
not compiled here. The script uses private parts of PyTorch, and is written for 2.13.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from asyncdflash.ops.attention import attend, make_mask
from asyncdflash.ops.recurrence import Recurrence
from asyncdflash.ops.triton import (
    convolution,
    grouped_matmul,
    paged_attention,
    patch_attention,
    prefill_attention,
    recurrence,
    symmetric_matmul,
    top_p,
    topk,
    transpose,
)


class Architecture(NamedTuple):
    """A compute capability, such as 89 for 8.9, and the shared memory that a block may have."""

    capability: int
    shared_bytes: int


ARCHITECTURES = {
    "sm80": Architecture(80, 166_912),  # A100
    "sm86": Architecture(86, 101_376),  # A10G, RTX 3090
    "sm89": Architecture(89, 101_376),  # L4, L40S, RTX 4090
    "sm90": Architecture(90, 232_448),  # H100, H200
    "sm100": Architecture(100, 232_448),  # B200
    "sm120": Architecture(120, 101_376),  # RTX 5090, RTX PRO 6000
}
FIRST_WITH_FP8 = 89
# The GPU tests run on Hopper, so only prefill is compiled for it: no other GPU takes its kernel.
HOPPER = 90
FP8 = torch.float8_e4m3fn
CUDA = torch.device("cuda:0")
ROW_LENGTH = 2048
# The sizes of keys and values in common targets. 192 is DeepSeek's, and 512 is Gemma 4's.
TARGET_HEADS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512))
DRAFTER_HEADS = (64, 96, 128, 256)


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


# Pretending to have a GPU


@contextmanager
def pretending(architecture: Architecture) -> Iterator[dict[str, int]]:
    """Make PyTorch and Triton see this GPU, and compile kernels without launching them.

    Yields the most shared memory that each kernel has needed, by its name.
    """
    major, minor = divmod(architecture.capability, 10)
    properties = SimpleNamespace(
        major=major,
        minor=minor,
        shared_memory_per_block_optin=architecture.shared_bytes,
        multi_processor_count=100,
        max_threads_per_multi_processor=1536,
        regs_per_multiprocessor=65536,
        warp_size=32,
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture.capability, 32),
        # Triton keeps its kernels by device, so each architecture is a device of its own.
        get_current_device=lambda: architecture.capability,
        get_current_stream=lambda device: 0,
    )
    needed: dict[str, int] = {}

    def record(kernel: Any) -> None:
        needed[kernel.name] = max(needed.get(kernel.name, 0), kernel.metadata.shared)

    def compile_only(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: record(kernel.warmup(*args, grid=grid, **kwargs))

    def compile_template(name: str, choices: list[Any], *_: Any, **__: Any) -> tuple[Any, Any]:
        """Take the place of Inductor's choice among kernels, of which it offers one by default."""
        (choice,) = choices
        request = choice.bmreq
        module = PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
        kernel = getattr(module, request.kernel_name)
        (config,) = kernel.configs
        needed[name] = kernel._precompile_config(config).kernel.metadata.shared
        return choice.output_node(), choice

    flex_lowering = import_module("torch._inductor.kernel.flex.flex_attention")
    replacements = {
        "torch.cuda.get_device_properties": lambda device=None: properties,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": lambda: None,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": lambda _: properties,
        # FlexAttention is traced on the CPU, where it would refuse gradients.
        "torch.nn.attention.flex_attention._validate_device": lambda *_: None,
    }
    triton.runtime.driver.set_active(driver)
    torch.compiler.reset()
    torch._inductor.utils.clear_caches()
    torch._inductor.runtime.hints.DeviceProperties.create.cache_clear()
    with ExitStack() as patches:
        for name, replacement in replacements.items():
            patches.enter_context(patch(name, replacement))
        patches.enter_context(patch.object(triton.JITFunction, "__getitem__", compile_only))
        patches.enter_context(
            patch.object(flex_lowering, "autotune_select_algorithm", compile_template)
        )
        yield needed


class Lowered(BaseException):
    """Ends a compiled function's call before it runs. Dynamo would wrap an `Exception`."""


def lower_for_cuda(module: torch.fx.GraphModule, inputs: list[Any], **_: Any) -> Any:
    """Take the place of Inductor's compiler: move a graph from the CPU to CUDA, and lower it."""
    placeholders = module.graph.find_nodes(op="placeholder")
    fake_mode = placeholders[0].meta["val"].fake_mode

    def on_cuda(tensor: Tensor) -> Tensor:
        with fake_mode:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA
            )

    for submodule in module.modules():
        for node in submodule.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", CUDA)
            node.meta["val"] = tree_map_only(Tensor, on_cuda, node.meta.get("val"))
            if node.target is torch.ops.higher_order.flex_attention:
                # On a CPU, FlexAttention does not keep this for the backward pass.
                node.update_arg(6, node.args[6] | {"OUTPUT_LOGSUMEXP": True})
    module.graph.output_node().meta.clear()
    cuda_inputs = [node.meta["val"] for node in placeholders]
    lowering = GraphLowering(module, example_inputs=cuda_inputs, shape_env=fake_mode.shape_env)
    with V.set_fake_mode(fake_mode), V.set_graph_handler(lowering), DebugContext():
        lowering.run(*cuda_inputs)

    def never_run(arguments: list[Any]) -> None:
        raise Lowered

    never_run._boxed_call = True  # type: ignore[attr-defined]
    return never_run


# The kernels, each launched as a run launches it


def flex_attention(key_dim: int, value_dim: int, trained: bool, softcap: float | None) -> None:
    """The target's attention in a packed row or, if `trained`, the drafter's with its gradients."""
    spans = 2 if trained else 1
    start = torch.zeros(spans, 1, ROW_LENGTH, dtype=torch.long)
    mask = make_mask(start, start + 1, spans * ROW_LENGTH, flex=True)
    shapes = [
        (1, 16, ROW_LENGTH, key_dim),
        (1, 4, spans * ROW_LENGTH, key_dim),
        (1, 4, spans * ROW_LENGTH, value_dim),
    ]
    inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=trained) for shape in shapes]
    backend = partial(compile_fx, inner_compile=lower_for_cuda)
    with suppress(Lowered):
        torch.compile(attend, dynamic=False, fullgraph=True, backend=backend)(
            *inputs, mask, softcap=softcap
        )


def decoding_attention(key_dim: int, value_dim: int) -> None:
    """Paged attention for single tokens and for chunks, which take different tiles."""
    caches = [empty(4, 8, 64, dim) for dim in (key_dim, value_dim)]
    new = [empty(2, 4, dim) for dim in (key_dim, value_dim)]
    paged_attention.write_kv_cache(*new, *caches, empty(2, dtype=torch.long))
    for length in (1, 16):
        span = empty(2, length, dtype=torch.long)
        block_table = empty(2, 4, dtype=torch.int32)
        query = empty(2 * length, 16, key_dim)
        paged_attention.attend(query, *caches, block_table, span, span, 1.0, None, None)


def prefill(head_dim: int) -> None:
    """Attention for a chunk of a long sample: by the prefill kernel if it suits, or else paged."""
    query = empty(ROW_LENGTH, 16, head_dim)
    cache = empty(4, 64, 64, head_dim)
    if prefill_attention.supports(query, cache):
        prefill_attention.attend(query, cache.flatten(1, 2), cache.flatten(1, 2), 0, 1.0)
    else:
        span = empty(1, ROW_LENGTH, dtype=torch.long)
        block_table = empty(1, 64, dtype=torch.long)
        paged_attention.attend(query, cache, cache, block_table, span, span, 1.0, None, None)


def tower_attention() -> None:
    """Attention among an image's patches. Other GPUs than Hopper use PyTorch's kernel."""
    heads = empty(ROW_LENGTH, 16, 72)
    patch_attention.attend(heads, heads, heads, heads, 1.0)


def experts(dtype: torch.dtype, transposed: bool = False) -> None:
    """The grouped matmul of Qwen3-30B-A3B's experts, with each tile, with and without SwiGLU."""
    num_experts, out_features, in_features = 128, 1536, 2048
    weight = empty(num_experts, out_features, in_features, dtype=dtype)
    if transposed:  # As gpt-oss stores its experts.
        weight = weight.mT.contiguous().mT
    for rows in (512, 4096, 65536):
        routing = [empty(num_experts, size, dtype=torch.int32) for size in (32, rows)]
        grouped_matmul.group_rows_by_expert(empty(rows, dtype=torch.long), *routing)
        scales = []
        if dtype == FP8:
            weight_scales = empty(num_experts, 12, 16, dtype=torch.float32)
            scales = [empty(16, rows, dtype=torch.float32), weight_scales]
        inputs = empty(rows, in_features, dtype=dtype)
        for features in (out_features, out_features // 2):
            grouped_matmul.grouped_matmul(inputs, weight, empty(rows, features), routing, scales)


def linear_attention() -> None:
    """The decoding kernels of a hybrid with Qwen3.5's sizes."""
    indices = empty(2, dtype=torch.long)
    positions = empty(2, 16, dtype=torch.long)
    recurrence.convolve(
        empty(3, 19, 8192), empty(32, 8192), empty(8192, 4), indices, positions, indices
    )
    heads = empty(32, 32, 128)
    inputs = Recurrence(heads, heads, heads, empty(32, 32, dtype=torch.float32), empty(32, 32))
    recurrence.scan(empty(3, 32, 128, 128, dtype=torch.float32), inputs, indices, indices, indices)


def sampling() -> None:
    logits = empty(2, 128_256, dtype=torch.float32)
    top_p.find_cutoffs(logits, 0.9, empty(2, 1, dtype=torch.float32))


def training() -> None:
    """The drafter's convolution, the top candidates and Muon's matmul."""
    tensors = [empty(512, 4096), empty(2, 4096), empty(512, 2, 256), empty(512, 4096)]
    convolution.backward(tensors, [tensors[0], empty(32, 2, 4096), tensors[2]], 16)
    for length in (1024, 4096):
        values = empty(512, length, dtype=torch.float32)
        topk.topk(values, empty(512, 16, dtype=torch.float32), empty(512, 16, dtype=torch.long))
    square = empty(2, 1024, 1024)
    for left, beta in ((square, 0), (square.mT, 0), (square, 0.5)):
        symmetric_matmul.symmetric_matmul(left, left, square, 0.5, beta)


def fp8_training() -> None:
    matrix = empty(4096, 4096, dtype=FP8)
    for row_scales in (None, empty(4096, 1, dtype=torch.float32)):
        transpose.transpose(matrix, row_scales, matrix)


def list_cases(architecture: Architecture) -> dict[str, Callable[[], None]]:
    """Return, by a description, each function that launches kernels on such a GPU."""
    cases: dict[str, Callable[[], None]] = {
        f"prefill attention, {dim}": partial(prefill, dim) for dim in (64, 128, 256)
    }
    if architecture.capability == HOPPER:
        return cases | {"vision tower's attention": tower_attention}
    for dim in DRAFTER_HEADS:
        cases[f"drafter attention, {dim}"] = partial(flex_attention, dim, dim, True, None)
    for dims in TARGET_HEADS:
        cases[f"target attention, {dims[0]}"] = partial(flex_attention, *dims, False, None)
        cases[f"decoding attention, {dims[0]}"] = partial(decoding_attention, *dims)
    cases["target attention, 256, capped"] = partial(flex_attention, 256, 256, False, 50.0)
    cases["experts"] = partial(experts, torch.bfloat16)
    cases["experts, transposed"] = partial(experts, torch.bfloat16, transposed=True)
    cases["experts, fp32"] = partial(experts, torch.float32)
    cases["linear attention"] = linear_attention
    cases["sampling"] = sampling
    cases["training"] = training
    if architecture.capability >= FIRST_WITH_FP8:
        cases["experts, FP8"] = partial(experts, FP8)
        cases["training, FP8"] = fp8_training
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--only", default="", help="compile only the cases with this in their name")
    arguments = parser.parse_args()
    # The backward pass is compiled with the forward one, and nothing is taken from a cache.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._functorch.config.enable_autograd_cache = False
    torch._inductor.config.use_static_triton_launcher = False  # It would load the kernel.
    too_large = 0
    for name in arguments.arch:
        architecture = ARCHITECTURES[name]
        for case, launch in list_cases(architecture).items():
            if arguments.only not in case:
                continue
            with pretending(architecture) as needed:
                launch()
            assert needed, f"{case} compiled no kernel"
            for kernel, size in needed.items():
                fits = size <= architecture.shared_bytes
                too_large += not fits
                verdict = "fits in" if fits else "DOES NOT FIT IN"
                limit = architecture.shared_bytes
                print(f"{name:6}{case:32}{kernel:26}{size:8,} {verdict} {limit:,}", flush=True)
    print(f"{too_large} kernels do not fit")
    return int(too_large > 0)


if __name__ == "__main__":
    sys.exit(main())
