"""How many masks and examples to `vmap` at once, from the numbers that a loss computes."""

from typing import NamedTuple

import equinox as eqx
import jax

from jaxdrop.filters.interface import Masks
from jaxdrop.filters.sites import Layout
from jaxdrop.numerics import models, tracing

# How many numbers and masks a chunk may hold. A CPU is fastest within its cache, a GPU when full.
_CPU_CHUNK, _GPU_CHUNK = (2**22, 1250), (2**28, 10_300)
# Past these sizes, XLA on a CPU is several times slower on a batch of masks, or of lattices.
_LARGE_MASK, _LARGE_SAMPLE = 2**16, 2**9


class ChunkSizes(NamedTuple):
    """The examples and the masks in a chunk, and whether it may span several lattices.

    Attributes:
        numbers: how many one sample's gradient holds at once, about.
    """

    examples: int
    masks: int
    nested: bool
    numbers: int

    def at_once(self, points: int, chunk_size: int | None) -> tuple[int, int]:
        """How many lattices of this many `points` go in a chunk, and how many points of each."""
        masks = chunk_size or self.masks
        return masks // points if self.nested or points == 1 else 1, masks


def measure(
    graph: list[tracing.Operation], layout: Layout, masks: Masks, batch: int, per_example: bool
) -> ChunkSizes:
    """`graph` is the loss on the arrays of the weights, those of an example, and a key."""
    weights = models.leaves(eqx.filter(layout.weights, eqx.is_array))
    on_weights, on_inputs = ({leaf.name for leaf in models.leaves(part)} for part in masks)
    masked = [leaf.name in on_weights or leaf.is_key for leaf in weights]
    sources = [*masked, *(leaf.name in on_inputs for leaf in models.leaves(layout.example)), True]
    by_mask = tracing.downstream(graph, (i for i, source in enumerate(sources) if source))
    by_example = tracing.downstream(graph, range(len(weights), len(sources)))

    def numbers(among: set[int]) -> int:
        return sum(step.size for step in graph if among.intersection(step.outputs))

    mask = 2 * sum(leaf.value.size for leaf, on in zip(weights, masked, strict=True) if on)
    own, cpu = mask if per_example else 0, jax.default_backend() == "cpu"
    budget, most = _CPU_CHUNK if cpu else _GPU_CHUNK
    examples = max(4 * budget // (1 + own + numbers(by_example)), 1)
    sample = 1 + mask + numbers(by_mask - by_example)
    sample += min(batch, examples) * (own + numbers(by_mask & by_example))
    count = 1 if cpu and mask > _LARGE_MASK else min(budget // sample, most) or 1
    held = sum(leaf.value.size for leaf in weights) + batch * (own + numbers(by_example))
    return ChunkSizes(examples, count, not cpu or sample <= _LARGE_SAMPLE, held)
