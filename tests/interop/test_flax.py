import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from flax.core import freeze

from jaxrnn import interop
from tests import recordings
from tests.interop import support
from tests.optional import nnx

KINDS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"]


def draw(key, shape, dtype=jnp.float32):
    """An initialiser that compiles nothing, and gives no zero biases."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return jnp.asarray(support.normal(rng, *shape), dtype)


INITS = {"kernel_init": draw, "recurrent_kernel_init": draw, "bias_init": draw}


def nnx_cell(kind, **options):
    return getattr(nnx, kind)(5, 6, **INITS, **options, rngs=nnx.Rngs(0))


def gru_params():
    return support.nest(recordings.load("flax_linen_grucell").params)


@pytest.mark.parametrize("name", recordings.names("flax_*"))
def test_recording(name, x64):
    recording = recordings.load(name)
    attrs, kind = recording.attrs, recording.meta["op"].rpartition(".")[2]
    cell = nnx_cell(kind) if "nnx" in name else getattr(linen, kind)(6)
    lengths, time = recording.inputs["seq_lengths"], np.arange(7)

    def compute(arrays):
        net, params = interop.from_flax(
            cell, support.nest({k: arrays[k] for k in recording.params})
        )
        net = dataclasses.replace(net, reverse=attrs.get("reverse", False))
        swap = (lambda v: v.swapaxes(0, 1)) if attrs.get("time_major") else (lambda v: v)
        xs = swap(arrays["inputs"])
        start = (arrays["c0"], arrays["h0"]) if "c0" in arrays else arrays["h0"]
        carry, ys = net.apply(params, xs, seq_lengths=lengths, initial_carry=(start,))
        # Flax runs on over the padding, and returns those outputs too.
        ys += net.apply(params, xs, mask=time >= lengths[:, None], initial_carry=carry)[1]
        if net.reverse and not attrs.get("keep_order"):
            order = (lengths[:, None] - 1 - time) % 7
            ys = jnp.take_along_axis(ys, order[..., None], axis=1)
        return {"outputs": swap(ys)} | dict(zip("hc", jax.tree.leaves(carry)[::-1], strict=False))

    support.check_recording(recording, compute)


@pytest.mark.parametrize("api", ["linen", "nnx"])
@pytest.mark.parametrize("kind", KINDS)
def test_live_cell_with_its_own_options(api, kind):
    options = {"activation_fn": jax.nn.soft_sign}
    options |= {"residual": True} if kind == "SimpleCell" else {"gate_fn": jax.nn.hard_sigmoid}
    rng = np.random.default_rng(0)
    x, c, h = support.normal(rng, 3, 5), support.normal(rng, 3, 6), support.normal(rng, 3, 6)
    carry = (c, h) if "LSTM" in kind else h
    if api == "nnx":
        cell = nnx_cell(kind, **options)
        want, weights = cell(carry, x), nnx.state(cell)
    else:
        cell = getattr(linen, kind)(6, **INITS, **options)
        want, variables = cell.init_with_output(jax.random.key(0), carry, x)
        weights = variables["params"]
    net, params = interop.from_flax(cell, weights)
    support.assert_close(net.step(params, (carry,), x), want)


def test_every_form_of_the_tree_gives_the_same():
    cell, params = linen.GRUCell(6), gru_params()
    boxed = jax.tree.map(lambda v: linen.Partitioned(v, (None,) * v.ndim), params)
    for tree in (boxed, freeze(params), recordings.load("flax_linen_grucell").params):
        support.assert_same_import(interop.from_flax(cell, tree), interop.from_flax(cell, params))


@pytest.mark.filterwarnings("ignore:keep_rngs")
def test_nnx_state_may_hold_a_random_stream_or_be_pure():
    cell = nnx_cell("LSTMCell", keep_rngs=True)
    want = interop.from_flax(cell, nnx.to_pure_dict(nnx.state(cell, nnx.Param)))
    assert "rngs" in nnx.state(cell)
    support.assert_same_import(interop.from_flax(cell, nnx.state(cell)), want)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_result_runs_on_the_kernel(kind):
    cell = nnx_cell(kind)
    support.assert_runs_on_the_kernel(*interop.from_flax(cell, nnx.state(cell)))


def test_larger_tree_names_the_paths_that_work():
    tree = {"params": {"encoder": {"cell": gru_params()}, "head": {"kernel": 0}, "b": gru_params()}}
    with pytest.raises(ValueError) as error:
        interop.from_flax(linen.GRUCell(6), tree)
    assert str(error.value).endswith("params['params']['encoder']['cell'], params['params']['b'].")
    cell = nnx_cell("GRUCell")
    with pytest.raises(ValueError, match=r"would work: params\['cell'\]"):
        interop.from_flax(cell, nnx.state(nnx.RNN(cell)))


class Renamed(linen.GRUCell):
    pass


class Changed(linen.GRUCell):
    def __call__(self, carry, inputs):
        return super().__call__(carry, 2 * inputs)


def test_subclass_that_keeps_the_step():
    want = interop.from_flax(linen.GRUCell(6), gru_params())
    support.assert_same_import(interop.from_flax(Renamed(6), gru_params()), want)


@pytest.mark.parametrize(
    ("cell", "change", "message"),
    [
        (linen.GRUCell(7), {}, r"'ir.kernel'.*\(in_features, 7\), got \(5, 6\)"),
        (linen.GRUCell(6), {"hn": {"kernel": np.ones((6, 6))}}, "'hn.bias' of params is missing"),
        (linen.GRUCell(6), {"norm": {"scale": np.ones(6)}}, "Left-over.*'norm.scale'"),
        (linen.LSTMCell(6), {}, "'ii.kernel' of params is missing"),
        (linen.GRUCell(6, carry_init=linen.initializers.ones), {}, "carry_init must give zeros"),
        (linen.ConvLSTMCell(6, (3,)), {}, "got ConvLSTMCell"),
        (linen.MGUCell(6), {}, "got MGUCell"),
        (linen.RNN(linen.GRUCell(6)), {}, "got RNN. Pass the cell inside it"),
        (linen.GRUCell, {}, "got the class GRUCell"),
        (Changed(6), {}, "got Changed. It overrides __call__"),
    ],
)
def test_refusals(cell, change, message):
    with pytest.raises(ValueError, match=message):
        interop.from_flax(cell, gru_params() | change)


def test_params_must_be_a_tree():
    with pytest.raises(ValueError, match=r"pass nnx\.state\(cell\)"):
        interop.from_flax(nnx_cell("GRUCell"), None)
