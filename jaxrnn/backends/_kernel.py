"""What a native backend gives the primitive, and one call of it with its maps and derivatives."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import unmapped_aval
from jaxtyping import Array

from jaxrnn.backends._derivatives import select
from jaxrnn.backends._folding import Geometry, Slot
from jaxrnn.backends._loop import Loop
from jaxrnn.compiler._partition import Role
from jaxrnn.compiler._rows import leading_rows

Flags = tuple[bool, ...]


class Kernel(abc.ABC):
    """Loops whose types are fixed, ready to run natively. The scan over them is its definition.

    Operands are the leaves of the loops, and results the leaves of their outcomes. The methods
    name both by position, and get and give arrays as ``_folding.py`` describes.

    Args:
        loops: The loops, without ``padding``.
        inputs: For each loop, the slots of its body's inputs.
        outputs: The same for its outputs.
    """

    platform: str
    insists: bool  # whether it runs even under an Auto mesh, or in an exported program

    def __init__(
        self,
        loops: Sequence[Loop],
        inputs: Sequence[Sequence[Slot]],
        outputs: Sequence[Sequence[Slot]],
    ) -> None:
        first = loops[0]
        self.structure = jax.tree.structure(list(loops))
        self.batch, self.time, self.time_axis = first.body.batch, first.time, first.time_axis
        flags = [(Role.ROWS, first.lengths, "int32"), (Role.STEPS, first.mask, "bool")]
        # The first leaf of the carry lends its sharding to the slots that the kernel adds.
        self.leader = inputs[0][len(jax.tree.leaves(first.consts))]
        shared = [self.row_slot(role, (), dtype) for role, v, dtype in flags if v is not None]
        self.inputs: list[Slot] = []
        self.outputs: list[Slot] = []
        self.input_ranges: list[range] = []  # of each body's inputs, and of its outputs
        self.output_ranges: list[range] = []
        for own, results in zip(inputs, outputs, strict=True):
            self.input_ranges.append(range(len(self.inputs), len(self.inputs) + len(own)))
            self.output_ranges.append(range(len(self.outputs), len(self.outputs) + len(results)))
            self.inputs += [*own, *shared]
            self.outputs += results

    def row_slot(self, role: Role, features: tuple[int, ...], dtype: Any) -> Slot:
        """A slot that starts with the batch axes."""
        like = self.leader.aval
        sharding = like.sharding.update(spec=jax.P(*tuple(like.sharding.spec)[: len(self.batch)]))
        shape, dtype = (*self.batch, *features), jax.numpy.dtype(dtype)
        aval = like.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)
        return Slot(role, aval, leading_rows(self.batch))

    @abc.abstractmethod
    def saved(self, moving: Flags) -> list[Slot] | None:
        """What the forward pass keeps for these operands' gradients; ``None`` if it has none."""

    @abc.abstractmethod
    def forward(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        wanted: Mapping[int, Any],
        moving: Flags,
    ) -> list[Array]:
        """Returns the results whose types are ``wanted``.

        If ``moving`` is not empty, the saved values follow the outputs among those results.
        """

    @abc.abstractmethod
    def backward(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        saved: Sequence[Array],
        cotangents: Mapping[int, Array],
        wanted: Mapping[int, Any],
        moving: Flags,
    ) -> list[Array]:
        """Returns the cotangents of the operands whose types are ``wanted``."""


class Map(NamedTuple):
    """One ``vmap`` around a call. A result that is not mapped is summed over the axis."""

    size: int
    mesh_axes: Any  # over which an Explicit mesh shards the axis
    operands: Flags
    results: Flags


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """One application of the primitive; ``_primitive.py`` describes the kinds.

    Attributes:
        outputs: The kernel's outputs that are results, or that have a tangent or cotangent.
        inputs: Its inputs that have a tangent or cotangent.
        moving: The inputs for whose gradients values are saved. It is empty if none are.
        maps: The outermost comes first, and so does its axis in each mapped array.
    """

    kernel: Kernel
    kind: Literal["primal", "tangent", "cotangent"]
    outputs: Flags
    inputs: Flags = ()
    moving: Flags = ()
    maps: tuple[Map, ...] = ()

    def __repr__(self) -> str:
        return f"{self.kind} on {self.kernel.platform}"

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    @property
    def saved(self) -> list[Slot]:
        return (self.moving and self.kernel.saved(self.moving)) or []

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The kernel's operands, the saved values, and the tangents or cotangents."""
        first = len(self.kernel.inputs)
        second = first if self.kind == "primal" else first + len(self.saved)
        return arguments[:first], arguments[first:second], arguments[second:]

    def slots(self) -> tuple[list[Slot], list[Slot]]:
        """The slots of the primitive's operands, and of its results."""
        operands, outputs = self.kernel.inputs, select(self.kernel.outputs, self.outputs)
        if self.kind == "primal":
            return operands, outputs + self.saved
        linear = select(operands, self.inputs), outputs
        given, results = linear if self.kind == "tangent" else linear[::-1]
        return [*operands, *self.saved, *given], results

    def result_types(self) -> list[Any]:
        types = []
        for index, slot in enumerate(self.slots()[1]):
            aval = slot.aval
            if slot.role is Role.STEPS:
                aval = unmapped_aval(self.kernel.time, min(self.kernel.time_axis, aval.ndim), aval)
            for level in reversed(self.maps):
                if level.results[index]:
                    aval = unmapped_aval(level.size, 0, aval, level.mesh_axes)
            types.append(aval)
        return types

    def remap(self, operands: Any, results: Any) -> "Call":
        """Replaces the flags of each map by ``operands(map)`` and ``results(map)``."""
        maps = (m._replace(operands=(*operands(m),), results=(*results(m),)) for m in self.maps)
        return self.replace(maps=tuple(maps))
