"""The sLSTM, the RG-LRU and the CfC against their authors' packages, in values and gradients."""

import jax
import numpy as np
import pytest
import torch
from ncps.torch import CfCCell
from recurrentgemma.jax.layers import RGLRU
from xlstm.blocks.slstm.cell import sLSTMCell_vanilla, sLSTMCellConfig

import jaxrnn
from tests.suite import assert_close, quick_jit, random_params

RNG = np.random.default_rng(0)
XS, WEIGHTS = (RNG.standard_normal((3, 7, 6), np.float32) for _ in range(2))
GAPS = RNG.exponential(size=(3, 7)).astype(np.float32)


def values_and_gradients(function, *point):
    ys, pull = jax.vjp(function, *point)
    return ys, pull(WEIGHTS)


def assert_agrees(cell, xs, want):
    def run(params, xs):
        return jaxrnn.unroll(cell, params, xs)[1]

    assert_close(
        quick_jit(lambda *p: values_and_gradients(run, *p))(random_params(cell, 6), xs), want
    )


def in_torch(function, cell, xs):
    point = jax.tree.map(
        lambda v: torch.tensor(v, requires_grad=True), (random_params(cell, 6), xs)
    )
    ys = function(*point)
    ys.backward(torch.tensor(WEIGHTS))
    return ys.detach().numpy(), jax.tree.map(lambda v: v.grad.numpy(), point)


@pytest.mark.parametrize("heads", [1, 2])
def test_slstm(heads):
    theirs = sLSTMCell_vanilla(
        sLSTMCellConfig(hidden_size=6, num_heads=heads, backend="vanilla", dtype="float32")
    )

    def run(p, xs):
        # Theirs is (head, gate and unit written, unit read).
        kernel = p["recurrent_kernel"].reshape(6 // heads, 4, heads, -1).permute(2, 1, 3, 0)
        weights = {"_recurrent_kernel_": kernel.flatten(1, 2), "_bias_": p["bias"]}
        ys, _ = torch.func.functional_call(theirs, weights, (xs @ p["input_kernel"],))
        return ys.transpose(1, 2).flatten(2)

    cell = jaxrnn.SLSTMCell(6, num_heads=heads)
    assert_agrees(cell, XS, in_torch(run, cell, XS))


def test_rglru():
    cell = jaxrnn.RGLRUCell(6, num_heads=2, input_projection=False)
    # At position 0, their layer leaves out the square root. The paper's equations do not.
    positions = np.tile(np.arange(1, 8), (3, 1))

    def run(p, xs):
        kernels = p["gate_kernel"].reshape(3, 2, 2, 3).transpose(1, 2, 0, 3)
        gates = [{"w": w, "b": b} for w, b in zip(kernels, p["bias"].reshape(2, 2, 3), strict=True)]
        weights = {"input_gate": gates[0], "a_gate": gates[1], "a_param": p["decay"]}
        return RGLRU(6, 2).apply({"params": weights}, xs, jax.numpy.asarray(positions))[0]

    with jax.numpy_rank_promotion("allow"):
        want = quick_jit(lambda *p: values_and_gradients(run, *p))(random_params(cell, 6), XS)
    assert_agrees(cell, XS, want)


@pytest.mark.parametrize(("layers", "xs"), [(0, XS), (2, (XS, GAPS))], ids=["plain", "timed"])
def test_cfc(layers, xs):
    theirs = CfCCell(6, 6, backbone_units=5, backbone_layers=layers)

    def run(p, xs):
        values, gaps = xs if isinstance(xs, tuple) else (xs, torch.ones(3, 7))
        products = [(torch.cat([p["input_kernel"], p["recurrent_kernel"]]), p["bias"])]
        products += [(p[f"kernel_{n}"], p[f"bias_{n}"]) for n in range(1, layers + 1)]
        kernel, bias = products.pop()
        products += zip(kernel.chunk(4, 1), bias.chunk(4), strict=True)
        names = [*(f"backbone.{2 * n}" for n in range(layers)), "ff1", "ff2", "time_a", "time_b"]
        weights = {}
        for name, (kernel, bias) in zip(names, products, strict=True):
            weights |= {f"{name}.weight": kernel.T, f"{name}.bias": bias}
        states = [torch.zeros(3, 6)]
        for t in range(7):
            step = (values[:, t], states[-1], gaps[:, t, None])
            states.append(torch.func.functional_call(theirs, weights, step)[0])
        return torch.stack(states[1:], 1)

    cell = jaxrnn.CfCCell(6, backbone_units=5, backbone_layers=layers)
    assert_agrees(cell, xs, in_torch(run, cell, xs))
