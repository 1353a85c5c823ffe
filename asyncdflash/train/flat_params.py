"""Where each of the drafter's parameters lies in one flat tensor, and which replica updates it."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from asyncdflash.drafter.parameters import ParameterSpec

# 16 bytes in bf16. Compiled code takes a parameter to be aligned if the one that it saw was, and
# layers and runs share that code.
ALIGNED = 8


@dataclass(frozen=True)
class FlatLayout:
    """Parameters end to end. Those of one shape are neighbours, and projections are first."""

    shapes: dict[str, torch.Size]

    @classmethod
    def of(cls, shapes: dict[str, torch.Size], specs: dict[str, ParameterSpec]) -> "FlatLayout":
        """Sizes that would break the alignment of all after them come last."""
        order = sorted(
            shapes, key=lambda x: (not specs[x].muon, shapes[x].numel() % ALIGNED > 0, shapes[x], x)
        )
        return cls({name: shapes[name] for name in order})

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split_with_sizes([shape.numel() for shape in self.shapes.values()])
        return {n: part.view(s) for (n, s), part in zip(self.shapes.items(), parts, strict=True)}

    def shards(self, count: int) -> list[tuple[slice, "FlatLayout"]]:
        """Cut it between parameters into shards of about equal size."""
        shapes: list[dict[str, torch.Size]] = [{} for _ in range(count)]
        start, size = 0, self.size
        for name, shape in self.shapes.items():
            shapes[(start + shape.numel() // 2) * count // size][name] = shape
            start += shape.numel()
        layouts = [FlatLayout(each) for each in shapes]
        bounds = pairwise(accumulate((layout.size for layout in layouts), initial=0))
        return [(slice(*ends), layout) for ends, layout in zip(bounds, layouts, strict=True)]

    def buckets(self, least: int) -> list[tuple[slice, list[str]]]:
        """Cut it between parameters: each of `least` elements apart, and smaller ones together."""
        buckets: list[tuple[slice, list[str]]] = []
        start = 0
        for name, shape in self.shapes.items():
            first, names = start, list[str]()
            if buckets and max(shape.numel(), start - buckets[-1][0].start) < least:
                part, names = buckets.pop()
                first = part.start
            start += shape.numel()
            buckets.append((slice(first, start), [*names, name]))
        return buckets
