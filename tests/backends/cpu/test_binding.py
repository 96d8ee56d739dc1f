"""The native side trusts nothing that Python has checked."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxrnn._native import instruction_sets
from jaxrnn.backends._kernel import call_by_name
from jaxrnn.backends.cpu import CpuKernel
from tests.implementations import needs_kernel

pytestmark = needs_kernel


def add_up(cell="relu", **changes):
    ones = np.ones((1, 1, 1), np.float32)
    arguments = {"xs": np.ones((1, 2, 3, 1), np.float32), "0.initial.h": np.zeros((1, 2, 1), "f")}
    arguments |= {"0.input_kernel": ones, "0.recurrent_kernel": ones}
    return (
        call_by_name(
            CpuKernel()._target(),
            arguments | changes,
            {"0.final.h": jax.ShapeDtypeStruct((1, 2, 1), np.float32)},
            cell=cell,
            reverse=np.ones(1, np.int32),
            backward=False,
            time_major=False,
            workers=np.int64(0),
            slices=np.int64(0),
        )["0.final.h"]
        .ravel()
        .tolist()
    )


def test_no_length_reads_out_of_bounds():
    assert add_up(lengths=np.int32([[-(2**31), 2**31 - 1]])) == [0, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": np.int32([[1]])}, r"lengths must have shape \(1, 2\), got \(1, 1\)"),
        ({"0.input_kernel": np.ones((1, 2, 1), "f")}, "0.input_kernel must have shape"),
        ({"0.initial.h": None}, "0.initial.h is missing"),
        ({"mask": np.ones((1, 2, 3), "f")}, "mask has the wrong type"),
        ({"0.peephole": np.ones(3, "f")}, "0.peephole is not a buffer of this call"),
        ({"cell": "mgu"}, "mgu is not a cell"),
    ],
)
def test_a_malformed_call_is_an_error(changes, message):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        add_up(**changes)


def test_the_report_names_the_build_in_use():
    report = subprocess.check_output([sys.executable, "-m", "jaxrnn"], text=True)
    assert f"cpu kernels: in use, {instruction_sets()[0]}" in report
