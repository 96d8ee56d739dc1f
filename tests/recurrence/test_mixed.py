"""A Stack of different cells, against the oracle run one layer after another."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn import CfCCell, GRUCell, LSTMCell, SimpleCell, Stack, sequence
from tests import oracle
from tests.flax_modules.apis import KEY, LENGTHS, both_apis, build, inputs, shapes
from tests.suite import assert_close, quick_jit, random_params

XS, GAPS, REAL = inputs(), abs(inputs(4, 5, seed=1)), np.arange(5) < LENGTHS[:, None]
STEPS = {LSTMCell: oracle.lstm(), GRUCell: oracle.gru(), SimpleCell: oracle.simple()}
TIMED = [GRUCell(5), CfCCell(2, backbone_units=3), CfCCell(4, backbone_units=3)]


def expected(layers, params, xs, gaps=None):
    carries = []
    for index, cells in enumerate(layers):
        outputs = []
        for cell, side in zip(cells, ("forward", "backward"), strict=False):
            step, own = STEPS.get(type(cell), oracle.cfc), params[f"layer_{index}"][side]
            fed = (xs, gaps) if step is oracle.cfc and gaps is not None else xs
            zeros = oracle.widen(cell.initial_carry((4,)))
            carry, ys, _ = oracle.unroll(
                step, own, fed, REAL, ~REAL, zeros, None, side != "forward"
            )
            carries.append(carry)
            outputs.append(ys)
        xs = np.concatenate(outputs, -1)
    return carries, xs


def test_cells_and_widths_may_differ_by_layer_and_direction():
    forward, backward = [LSTMCell(6), GRUCell(2)], [SimpleCell(3), CfCCell(5, backbone_units=3)]
    net = Stack(forward, bidirectional=True, backward_cell=backward)
    params = random_params(net, 3)
    got = quick_jit(net.apply)(params, (XS, GAPS), seq_lengths=LENGTHS)
    assert net.num_layers == 2
    assert_close(got, expected(zip(forward, backward, strict=True), params, XS, GAPS))


def test_a_list_of_one_kind_is_the_repeated_cell():
    listed, repeated = Stack([GRUCell(2)] * 2), Stack(GRUCell(2), num_layers=2)
    programs = [
        jax.make_jaxpr(lambda n=n: n.apply(n.init(KEY, 3), XS))() for n in (listed, repeated)
    ]
    assert str(programs[0]) == str(programs[1])
    assert hash(listed) == hash(Stack((GRUCell(2), GRUCell(2))))


@both_apis
def test_the_gaps_reach_every_layer_of_a_module(api):
    tree, call = build(api, "RNN", TIMED, xs=(XS, GAPS))
    got = quick_jit(call)(tree, (XS, GAPS), seq_lengths=LENGTHS)
    assert_close(got, expected([[cell] for cell in TIMED], tree, XS, GAPS))


def test_gaps_in_a_step_and_in_a_ragged_batch_and_no_gaps():
    net = Stack(TIMED[1], num_layers=2)
    params, layers = random_params(net, 3), [[TIMED[1]]] * 2
    ragged = sequence.Ragged((XS[REAL], GAPS[REAL]), np.cumsum([0, *LENGTHS]))

    def three_ways():
        y = net.step(params, None, (XS[:, 0], GAPS[:, 0]), mask=REAL[:, 0])[1]
        return y, net.apply(params, ragged)[1].values, net.apply(params, XS, mask=REAL)[1]

    ys = expected(layers, params, XS, GAPS)[1]
    assert_close(quick_jit(three_ways)(), (ys[:, 0], ys[REAL], expected(layers, params, XS)[1]))


@dataclasses.dataclass(frozen=True)
class Embedding(jaxrnn.Cell):
    num_feature_axes = 0

    def init(self, key, in_features):
        return jnp.zeros((7, 3))

    def initial_carry(self, batch_shape):
        return ()

    def step(self, params, carry, x):
        return carry, params[x]


def test_a_layer_may_read_another_kind_of_input_than_it_gives():
    net, tokens = Stack([Embedding(), GRUCell(2)]), np.arange(20).reshape(4, 5) % 7
    params = random_params(net, jax.ShapeDtypeStruct((), np.int32))
    assert shapes(params["layer_1"]["forward"]) == shapes(random_params(GRUCell(2), 3))
    embedded = params["layer_0"]["forward"][tokens]
    want = expected([[GRUCell(2)]], {"layer_0": params["layer_1"]}, embedded)
    assert_close(quick_jit(net.apply)(params, tokens, mask=REAL), want)
    with pytest.raises(ValueError, match=r"Embedding in layer 1 reads 0 feature axes.*\(2,\)"):
        random_params(Stack([GRUCell(2), Embedding()]), 3)
