import jax
import numpy as np
import pytest

from jaxrnn import interop
from tests import recordings
from tests.interop import support


def modules(flat, scope=None):
    """Haiku's two levels from a recording's dotted names, perhaps under another scope."""
    tree = {}
    for name, value in flat.items():
        core, *inner, leaf = name.split(".")
        tree.setdefault("/".join([scope or core, *inner]), {})[leaf] = value
    return tree


def core(kind, scope=None):
    flat = recordings.load(f"haiku_{kind}").params
    return modules({name: value.astype(np.float32) for name, value in flat.items()}, scope)


@pytest.mark.parametrize("name", recordings.names("haiku_*"))
def test_recording(name, x64):
    recording = recordings.load(name)

    def compute(arrays):
        net, params = interop.from_haiku(modules({key: arrays[key] for key in recording.params}))
        start = (arrays["c0"], arrays["h0"]) if "c0" in arrays else arrays["h0"]
        carry, ys = net.apply(params, arrays["inputs"], initial_carry=(start,), time_major=True)
        return {"outputs": ys} | dict(zip("hc", jax.tree.leaves(carry)[::-1], strict=False))

    support.check_recording(recording, compute)


@pytest.mark.parametrize("kind", ["lstm", "gru", "vanillarnn"])
def test_any_name_and_scope(kind):
    want = interop.from_haiku(core(kind))
    for scope in ("agent/~/core", "encoder", "model/~_build/memory_1"):
        support.assert_same_import(interop.from_haiku(core(kind, scope)), want)


@pytest.mark.parametrize("kind", ["lstm", "gru", "vanillarnn"])
def test_result_runs_on_the_kernel(kind):
    support.assert_runs_on_the_kernel(*interop.from_haiku(core(kind)))


def test_error_gives_a_selection_that_works():
    head = {"model/linear": {"w": np.ones((6, 4)), "b": np.ones(4)}}
    params = core("lstm", "model/lstm") | head
    with pytest.raises(ValueError, match=r"Left-over.*'model/linear/w'") as error:
        interop.from_haiku(params)
    selected = eval(str(error.value).partition("as in ")[2][:-1], {"params": params})
    support.assert_same_import(interop.from_haiku(selected), interop.from_haiku(core("lstm")))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (core("lstm") | core("lstm", "lstm_1") | core("gru"), "'lstm/', 'lstm_1/', 'gru/'"),
        ({"linear": {"w": np.ones((9, 8)), "b": np.ones(8)}}, "must hold a Haiku core"),
        ({"lstm/linear": {"w": np.ones((11, 24))}}, "'lstm/linear/b' of params is missing"),
        ({"lstm/linear": {"w": np.ones((11, 22))}}, r"'lstm/linear/w'.*got \(11, 22\)"),
        ({"lstm/linear": {"w": np.ones((6, 24))}}, r"'lstm/linear/w'.*got \(6, 24\)"),
        ({"gru": {"w_i": np.ones((5, 18))}}, "'gru/w_h' of params is missing"),
        ({"gru": core("gru")["gru"] | {"b": np.ones(17)}}, r"'gru/b'.*\(18,\), got \(17,\)"),
        # On its own, this Linear has the shapes of an LSTM.
        ({"vanilla_rnn/linear": {"w": np.ones((5, 4)), "b": np.ones(4)}}, "linear_1/w'.*missing"),
        ([], "got list"),
    ],
)
def test_refusals(params, message):
    with pytest.raises(ValueError, match=message):
        interop.from_haiku(params)
