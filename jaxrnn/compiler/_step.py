"""A traced step, and what each of its values depends on."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrnn.compiler._graph import CannotCompileError, Rows, Value, ancestors
from jaxrnn.compiler._rows import label_rows, leading_rows

# The bits of a dependence. Leaf i of the carry has the bit CARRY << i.
INPUT = 1
PINNED = 2  # the same at every step, and yet it must be computed at every step
CARRY = 4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    """The graph of ``(consts, carry, xs) -> (new_carry, ys)``, each a flat list of values.

    Attributes:
        batch: The shape of the batch.
        seeds: The inputs that are known to start with the batch axes.
        mixed: After :meth:`labelled`, the values in which a row may depend on another.
        recomputes: Whether the step used :func:`jax.checkpoint`, which inlining has removed.
    """

    consts: Sequence[Value]
    carry: Sequence[Value]
    xs: Sequence[Value]
    new_carry: Sequence[Value]
    ys: Sequence[Value]
    batch: tuple[int, ...] = ()
    seeds: frozenset[Value] = frozenset()
    mixed: Mapping[Value, CannotCompileError] = dataclasses.field(default_factory=dict)
    recomputes: bool = False

    def replace(self, **changes: Any) -> "Step":
        return dataclasses.replace(self, **changes)

    @property
    def inputs(self) -> list[Value]:
        return [*self.consts, *self.carry, *self.xs]

    @property
    def outputs(self) -> list[Value]:
        return [*self.new_carry, *self.ys]

    def with_outputs(self, outputs: Sequence[Value]) -> "Step":
        return self.replace(new_carry=outputs[: len(self.carry)], ys=outputs[len(self.carry) :])

    @property
    def sizes(self) -> tuple[int, ...]:
        """The batch axes that :data:`Rows` has entries for."""
        return tuple(size for size in self.batch if size != 1)

    @functools.cached_property
    def values(self) -> list[Value]:
        """The inputs and all that is computed from them, each after its operands."""
        return ancestors([*self.inputs, *self.outputs], set(self.inputs))

    @functools.cached_property
    def dependence(self) -> dict[Value, int]:
        """For each value, the bits of what it depends on. It is 0 if it may be computed once."""
        bits = dict.fromkeys(self.consts, 0) | dict.fromkeys(self.xs, INPUT)
        bits |= {leaf: CARRY << index for index, leaf in enumerate(self.carry)}
        for value in self.values:
            if value not in bits:
                bits[value] = functools.reduce(int.__or__, (bits[v] for v in value.operands), 0)
                # A custom_vjp rule that clips, say, acts on each step's gradient on its own.
                if not bits[value] and value.name in ("custom_vjp_call", "rng_uniform"):
                    bits[value] = PINNED
        return bits

    def reads_carry(self, value: Value) -> bool:
        return self.dependence[value] >= CARRY

    def prove_rows(self, *, outputs_have_rows: bool) -> tuple["Step", set[Value]]:
        """Returns the step with its rows labelled, and the unseeded values that are read by rows.

        Args:
            outputs_have_rows: Whether every output is known to start with the batch axes.
        """
        rows = leading_rows(self.batch)
        wanted: list[Rows | None] = [rows if leaf in self.seeds else None for leaf in self.carry]
        wanted += [rows if outputs_have_rows else None] * len(self.ys)
        recurrent = set(filter(self.reads_carry, self.values))
        seeds = dict.fromkeys(self.seeds, rows)
        found = label_rows(self.outputs, wanted, seeds, self.sizes, recurrent)
        consts, carry, xs = (
            [found.seeds.get(v, v) for v in group] for group in (self.consts, self.carry, self.xs)
        )
        labelled = self.replace(consts=consts, carry=carry, xs=xs, mixed=found.mixed)
        return labelled.with_outputs(found.outputs), found.per_row
