"""The pronunciation, reinforcement learning and long-memory examples, in short runs."""

import importlib
import itertools
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(command):
        name, *flags = command.split()
        plot = tmp_path / "plot.png"
        monkeypatch.setattr("sys.argv", [name, *flags, "--plot", str(plot)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert plot.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_pronounce_learns(run):
    printed = run("pronounce.py --steps 80 --test-words 128")
    phoneme_rate, word_rate = map(float, re.findall(r"error rate: (.+)%", printed))
    assert phoneme_rate < 35 and phoneme_rate < word_rate < 90


def test_a_beam_as_wide_as_the_alphabet_finds_the_best_two_steps():
    pronounce = importlib.import_module("pronounce")
    rng, size, end = np.random.default_rng(0), len(pronounce.PHONEMES), pronounce.END
    params = jax.tree.map(
        lambda v: rng.normal(0, 0.3, v.shape).astype(v.dtype),
        jax.eval_shape(pronounce.init, jax.random.key(0)),
    )
    letters, counts = np.array([[3, 7], [5, 9]]), np.array([2, 1])
    found = pronounce.beam_search(params, letters, counts, size)

    every = np.array([(end, end), *itertools.product(range(1, size), range(size))])
    lengths = np.where(every[:, 0] == end, 1, 2)
    for row in range(2):
        word = letters[[row] * len(every)], counts[[row] * len(every)]
        batch = pronounce.lexicon.Batch(*word, every, lengths)
        scores = np.asarray(jax.jit(pronounce.follow)(params, batch)[0])
        best = np.argsort(-scores)[:size]
        np.testing.assert_allclose(found.log_probs[row], scores[best], rtol=1e-4)
        np.testing.assert_array_equal(found.tokens[row, :3], every[best[:3]])


def test_error_rates_use_the_nearest_pronunciation():
    lexicon = importlib.import_module("lexicon")
    assert lexicon.edit_distance("kitten", "sitting") == 3
    words = {"right": [(1, 2), (1, 3, 4)], "short": [(5, 6, 7, 8)], "silent": [(9,)]}
    guesses = {"right": (1, 3, 4), "short": (5, 7, 8), "silent": ()}
    assert lexicon.error_rates(guesses, words) == (2 / 8, 2 / 3)


@pytest.mark.slow
def test_only_the_recurrent_agent_earns_a_return(run):
    printed = run("recurrent_ppo.py --steps 10000 --seeds 2")
    recurrent, memoryless = (np.float64(r.split()) for r in re.findall("by seed (.+)", printed))
    assert recurrent.shape == (2,) and np.all(recurrent > 0.8)
    assert np.all(abs(memoryless) < 0.25)  # five standard errors of 425 coin tosses


@pytest.mark.slow
def test_every_cell_solves_a_short_adding_problem(run):
    printed = run("long_memory.py --length 50 --steps 300")
    constant, *errors = map(float, re.findall(r"test error ([\d.]+)", printed))
    assert constant == pytest.approx(1 / 6, rel=0.15)
    assert len(errors) == 3 and max(errors) < constant / 10
