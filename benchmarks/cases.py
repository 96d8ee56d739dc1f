"""The benchmark's problems: sizes, and seeded inputs and weights that every contender shares."""

import dataclasses
from typing import Any

import numpy as np

BLOCKS = {"lstm": 4, "gru": 3}


@dataclasses.dataclass(frozen=True)
class Case:
    """A stack's sizes. A ragged case has lengths spread evenly from a tenth of ``time`` up."""

    name: str
    time: int
    batch: int
    inputs: int
    features: int
    layers: int = 1
    bidirectional: bool = False
    ragged: bool = False
    rollout: bool = False  # each step starts an episode with probability 1/20

    @property
    def directions(self) -> tuple[str, ...]:
        return ("forward", "backward") if self.bidirectional else ("forward",)

    def width(self, layer: int) -> int:
        """What a layer reads."""
        return self.features * len(self.directions) if layer else self.inputs

    def lengths(self) -> np.ndarray | None:
        if not self.ragged:
            return None
        lengths = np.linspace(max(1, self.time // 10), self.time, self.batch).astype(np.int32)
        return np.random.default_rng(0).permutation(lengths)

    def resets(self) -> np.ndarray | None:
        if not self.rollout:
            return None
        return np.random.default_rng(3).random((self.batch, self.time)) < 0.05

    def real_steps(self) -> int:
        lengths = self.lengths()
        return self.time * self.batch if lengths is None else int(lengths.sum())

    def flops(self, cell: str, mode: str) -> float:
        """The products' operations on real steps. Training has three products for each."""
        reads = sum(self.width(layer) + self.features for layer in range(self.layers))
        step = 2 * reads * BLOCKS[cell] * self.features * len(self.directions)
        return float(step * self.real_steps() * (3 if mode == "training" else 1))


GRID = (
    Case("stream", 200, 1, 64, 128),
    Case("small", 100, 16, 32, 64),
    Case("long", 1000, 8, 16, 32),
    Case("medium", 128, 32, 128, 128),
    Case("large", 100, 64, 256, 256),
    Case("wide", 50, 32, 512, 512),
    Case("ragged", 200, 32, 80, 160, layers=2, bidirectional=True, ragged=True),
)

# The same kinds of problem at sizes that fit no vector and no tile.
OFF_GRID = (
    Case("stream", 200, 1, 61, 150),
    Case("small", 100, 27, 1, 50),
    Case("long", 1000, 5, 1, 50),
    Case("medium", 128, 27, 150, 150),
    Case("large", 100, 5, 150, 650),
    Case("wide", 50, 27, 650, 650),
    Case("ragged", 200, 27, 83, 150, layers=2, bidirectional=True, ragged=True),
)


def inputs(case: Case) -> np.ndarray:
    """Batch-major inputs."""
    shape = (case.batch, case.time, case.inputs)
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def weights(case: Case, cell: str) -> dict[str, Any]:
    """A Stack's tree, drawn as PyTorch initialises."""
    rng, width = np.random.default_rng(2), BLOCKS[cell] * case.features

    def direction(layer: int) -> dict[str, np.ndarray]:
        shapes = {
            "input_kernel": (case.width(layer), width),
            "recurrent_kernel": (case.features, width),
            "bias": (width,),
        } | ({"candidate_bias": (case.features,)} if cell == "gru" else {})
        bound = case.features**-0.5
        return {k: rng.uniform(-bound, bound, s).astype(np.float32) for k, s in shapes.items()}

    return {
        f"layer_{layer}": {name: direction(layer) for name in case.directions}
        for layer in range(case.layers)
    }
