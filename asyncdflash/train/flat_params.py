"""Where each of the drafter's parameters lies in one flat tensor, and which replica updates it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from asyncdflash.drafter.parameters import ParameterSpec

# This is 16 bytes in bf16. Compiled code assumes that a parameter is aligned if the one that it
# was compiled for was, and layers and runs share that code.
_ALIGNMENT_ELEMENTS = 8


@dataclass(frozen=True)
class FlatLayout:
    """Named tensors laid end to end in one flat tensor, in the order of `shapes`."""

    shapes: dict[str, torch.Size]

    @classmethod
    def of(cls, shapes: dict[str, torch.Size], specs: dict[str, ParameterSpec]) -> "FlatLayout":
        """Lay out a drafter's parameters: Muon's first, and those of one shape side by side.

        In each optimizer's part, the sizes that would misalign all that follow them come last.
        """

        def order(name: str) -> tuple[bool, bool, torch.Size, str]:
            is_adamw = not specs[name].muon
            misaligns = shapes[name].numel() % _ALIGNMENT_ELEMENTS > 0
            return is_adamw, misaligns, shapes[name], name

        return cls({name: shapes[name] for name in sorted(shapes, key=order)})

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return each named tensor as a view of `flat` [size], in its own shape."""
        pieces = flat.split_with_sizes([shape.numel() for shape in self.shapes.values()])
        return {
            name: piece.view(shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def shards(self, count: int) -> list[tuple[slice, "FlatLayout"]]:
        """Cut the layout between parameters into `count` shards of about equal size.

        Returns each shard's span of the flat tensor, and its own layout.
        """
        shapes_by_shard: list[dict[str, torch.Size]] = [{} for _ in range(count)]
        total_size = self.size
        start = 0
        for name, shape in self.shapes.items():
            midpoint = start + shape.numel() // 2
            shapes_by_shard[midpoint * count // total_size][name] = shape
            start += shape.numel()

        shards = []
        start = 0
        for shapes in shapes_by_shard:
            layout = FlatLayout(shapes)
            shards.append((slice(start, start + layout.size), layout))
            start += layout.size
        return shards

    def buckets(self, min_size: int) -> list[tuple[slice, list[str]]]:
        """Group neighbouring parameters into buckets, and return each one's span and names.

        A parameter of at least `min_size` elements is a bucket alone. Smaller ones share a bucket
        until it has that many.
        """
        buckets: list[tuple[slice, list[str]]] = []
        start = 0
        for name, shape in self.shapes.items():
            stop = start + shape.numel()
            last_has_room = bool(buckets) and start - buckets[-1][0].start < min_size
            if last_has_room and shape.numel() < min_size:
                span, names = buckets[-1]
                buckets[-1] = slice(span.start, stop), [*names, name]
            else:
                buckets.append((slice(start, stop), [name]))
            start = stop
        return buckets
