"""The native side trusts nothing that Python has checked. ``make asan`` tries far more damage."""

import dataclasses
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxrnn import unroll
from jaxrnn._native import instruction_sets
from jaxrnn.backends.cpu import CpuKernel
from jaxrnn.backends.cpu._bytecode import opcode
from tests.implementations import needs_kernel
from tests.zoo import Plain

pytestmark = needs_kernel

ERRORS = (ValueError, jax.errors.JaxRuntimeError)


class Adder(Plain):
    def step(self, params, total, x):
        return total + x, None


@dataclasses.dataclass(frozen=True)
class Call:
    """A custom call that adds up two rows of three ones."""

    program: np.ndarray
    sizes: np.ndarray
    lengths: np.ndarray
    mask: np.ndarray
    buffers: list[np.ndarray]
    results: list[jax.ShapeDtypeStruct]

    def run(self, **changes):
        call = dataclasses.replace(self, **changes)
        totals, *_ = jax.ffi.ffi_call(CpuKernel().target(), call.results)(
            call.lengths,
            call.mask,
            *call.buffers,
            program=np.int32(call.program),
            sizes=np.int64(call.sizes),
        )
        return np.ravel(totals).tolist()


@pytest.fixture(scope="module")
def call():
    """As the library makes it, so that nothing here depends on the layout of the words."""
    calls = []

    def intercept(target, results):
        def keep(lengths, mask, *buffers, program, sizes):
            arrays = [np.ones(v.shape, v.dtype) for v in buffers]
            calls.append(Call(program, sizes, lengths, mask, arrays, results))
            return [np.zeros(v.shape, v.dtype) for v in results]

        return keep

    with mock.patch("jax.ffi.ffi_call", intercept):
        unroll(Adder(1), {}, np.ones((2, 3, 1), np.float32), implementation="cpu")
    return calls[0]


def test_the_undamaged_call_runs(call):
    assert call.run() == [4, 4]  # the carry starts at one


def test_no_length_reads_out_of_bounds(call):
    assert call.run(lengths=np.int32([-(2**31), 2**31 - 1])) == [1, 4]
    assert call.run(lengths=np.int32([-1, 4]), mask=np.arange(6) != 4) == [1, 3]


def with_word(words, at, word):
    return np.where(np.arange(len(words)) == at, word, words)


def with_opcode(call, name):
    (at,) = np.flatnonzero(call.program == opcode("add.vv"))
    return {"program": with_word(call.program, at, opcode(name))}


def like(buffer, more):
    return np.zeros(buffer.size + more, buffer.dtype)


DAMAGE = {
    "the program ends too soon": lambda c: {"program": c.program[:-1]},
    "the program has words after its end": lambda c: {"program": [*c.program, 0]},
    "an opcode is unknown": lambda c: with_opcode(c, "add.vvvvv"),
    "an operation has the wrong operands": lambda c: with_opcode(c, "neg.v"),
    "an operand has the wrong stride": lambda c: with_opcode(c, "add.sv"),
    "a product has the wrong operands": lambda c: with_opcode(c, "product"),
    "sizes needs 6 entries": lambda c: {"sizes": c.sizes[:4]},
    "a size is not positive": lambda c: {"sizes": with_word(c.sizes, 2, 0)},
    "a size is too large": lambda c: {"sizes": with_word(c.sizes, 2, 2**62)},
    "the rows do not divide": lambda c: {"sizes": with_word(c.sizes, 3, 3)},
    "lengths has the wrong size": lambda c: {"lengths": np.int32([1])},
    "mask has the wrong size": lambda c: {"mask": np.ones(6, np.float32)},
    "a buffer is missing": lambda c: {"buffers": c.buffers[:-1]},
    "a buffer is left over": lambda c: {"results": c.results * 2},
    "a buffer has the wrong size": lambda c: {"sizes": with_word(c.sizes, 2, 4)},
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_malformed_call_is_an_error(call, message):
    with pytest.raises(ERRORS, match=f"jaxrnn kernel: {message}"):
        call.run(**DAMAGE[message](call))


@pytest.mark.parametrize("more", [-1, 1])
def test_the_size_of_every_buffer_is_checked(call, more):
    for side in ("buffers", "results"):
        buffers = getattr(call, side)
        for at, buffer in enumerate(buffers):
            with pytest.raises(ERRORS, match="a buffer has the wrong size"):
                call.run(**{side: [*buffers[:at], like(buffer, more), *buffers[at + 1 :]]})


def test_words_throughout_the_program_are_checked(call):
    for at in range(0, len(call.program), 7):
        with pytest.raises(ERRORS, match="a word of the program is out of range"):
            call.run(program=with_word(call.program, at, -(2**31)))


def test_the_report_names_the_build_in_use():
    report = subprocess.check_output([sys.executable, "-m", "jaxrnn"], text=True)
    assert f"cpu kernels: in use, {instruction_sets()[0]}" in report
