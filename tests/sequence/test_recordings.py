"""Paddle's recorded results and gradients."""

import jax
import numpy as np
import pytest

from jaxrnn import sequence
from tests import recordings

KINDS = ("row_conv", "sequence_pool", "context_projection", "sequence_conv", "sequence_softmax")


def replay(name, attrs, r, params):
    if "row_conv" in name:
        return sequence.row_conv(r, params["Filter"]).values, {}
    if "softmax" in name:
        return sequence.softmax(r).values, {}
    if attrs.get("pooltype") == "MAX":
        values, index = sequence.max_pool(r)
        return values, {"MaxIndex": index}
    if "pool" in name:
        return sequence.pool(r, attrs["pooltype"].lower().replace("average", "mean")), {}
    window = attrs["contextStart"], attrs["contextLength"]
    y = sequence.context_projection(r, *window, padding=params.get("PaddingData")).values
    return (y @ params["Filter"] if "Filter" in params else y), {}


@pytest.mark.parametrize("name", [n for kind in KINDS for n in recordings.names(f"paddle_{kind}*")])
@pytest.mark.sampled(one_in=3)
def test_operation_matches_paddle(name):
    recording = recordings.load(name)

    @jax.jit
    def run(arrays):
        def forward(arrays):
            r = sequence.Ragged(arrays["X"], recording.inputs["lod"])
            return replay(name, recording.attrs, r, arrays)

        out, pullback, indices = jax.vjp(forward, arrays, has_aux=True)
        return out, indices, pullback(recording.cotangents.get("Out", out))[0]

    with jax.enable_x64(recording.inputs["X"].dtype == np.float64):
        out, indices, gradients = run({"X": recording.inputs["X"], **recording.params})

    recordings.assert_matches(out, recording.outputs["Out"])
    for key in recording.outputs.keys() - {"Out"}:
        np.testing.assert_array_equal(indices[key], recording.outputs[key])
    for key, recorded in recording.gradients.items():
        recordings.assert_matches(gradients[key], recorded, key)


@pytest.mark.parametrize("name", recordings.names("paddle_sequence2batch_*"))
def test_reordering_matches_paddle(name, x64):
    recording = recordings.load(name)
    rows, reverse = recording.inputs["sequence"], recording.attrs["is_reverse"]

    @jax.jit
    def run(r):
        batch = sequence.to_batch(r, reverse=reverse)
        back = sequence.from_batch(batch, r, reverse=reverse)
        return *sequence.batch_index(r, reverse=reverse), batch, back.values

    *results, back = run(sequence.Ragged(rows, recording.inputs["lod"]))

    for key, got in zip(
        ("batch_index", "batch_starts", "seq_order", "batch"), results, strict=True
    ):
        np.testing.assert_array_equal(got, recording.outputs[key], err_msg=key)
    np.testing.assert_array_equal(back, rows)
