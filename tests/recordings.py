"""Reads the recorded calls of other systems, kept in ``tests/data/reference``."""

import dataclasses
import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "data" / "reference"

# A NumPy loop matches the recordings to 1e-14 and 5e-6 of max(1, largest value).
TOLERANCE = {np.dtype("float64"): 1e-11, np.dtype("float32"): 2e-5}


@dataclasses.dataclass(frozen=True)
class Recording:
    meta: dict
    inputs: dict
    params: dict
    outputs: dict
    cotangents: dict
    gradients: dict

    @property
    def attrs(self):
        return self.meta["attrs"]


def names(pattern):
    found = sorted(path.stem for path in FOLDER.glob(f"{pattern}.npz"))
    assert found, f"no recording matches {pattern}"
    return found


def load(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        groups = [
            {key.removeprefix(group): file[key] for key in file if key.startswith(group)}
            for group in ("in/", "param/", "out/", "cot/", "grad/")
        ]
        return Recording(json.loads(str(file["meta"])), *groups)


def assert_matches(got, recorded, name=""):
    assert np.shape(got) == recorded.shape, name
    bound = TOLERANCE[recorded.dtype] * max(1.0, np.abs(recorded).max(initial=0))
    np.testing.assert_allclose(got, recorded, rtol=0, atol=bound, equal_nan=False, err_msg=name)
