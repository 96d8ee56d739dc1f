"""Two public models against their originals. Their packages are only read, never imported."""

import importlib.metadata
import subprocess

import jax
import numpy as np
import onnxruntime
import pytest
import soundfile
import torch

from examples import voice_activity as example
from jaxrnn import interop
from tests.interop import support

SENTENCES = ["The ferry leaves at seven in the morning.", "Bring a warm coat and some bread."]


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Two synthesised sentences between pauses, over faint noise; and when each is spoken."""
    path = tmp_path_factory.mktemp("audio") / "talk.wav"
    pieces, spans = [], []
    for sentence in SENTENCES:
        subprocess.run(["espeak-ng", "-w", str(path), sentence], check=True)
        speech, rate = soundfile.read(path)
        pieces += [np.zeros(rate), np.trim_zeros(speech)]
        end = sum(map(len, pieces))
        spans.append(((end - len(pieces[-1])) / rate, end / rate))
    audio = np.concatenate([*pieces, np.zeros(rate)])
    audio += 0.003 * np.random.default_rng(0).standard_normal(len(audio))
    soundfile.write(path, np.stack([audio, audio / 2], axis=1), rate)
    return path, spans


@pytest.fixture(scope="module")
def original(talk):
    """The audio, and Silero's own streaming model's probabilities for it."""
    audio = example.read_audio(talk[0])
    session = onnxruntime.InferenceSession(example.packaged("silero_vad.onnx"))
    padded, state, found = np.pad(audio, (64, -len(audio) % 512)), np.zeros((2, 1, 128), "f4"), []
    for begin in range(0, len(audio), 512):
        feed = {"input": padded[None, begin : begin + 576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feed)
        found.append(probability[0, 0])
    assert min(found) < 0.05 and max(found) > 0.95
    return audio, np.array(found)


@pytest.mark.parametrize("block", [1, 7, example.BLOCK], ids=["frames", "chunks", "whole"])
@pytest.mark.parametrize("source", ["safetensors", "onnx"])
def test_silero_matches_onnxruntime(original, source, block):
    audio, want = original
    net, weights = example.load_model()
    if source == "onnx":
        net, weights["lstm"] = interop.from_onnx(example.packaged("silero_vad_16k_sequence.onnx"))
    got = example.speech_probabilities(net, weights, audio, block)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4, strict=True)


def test_example_prints_the_sentences(talk, tmp_path, capsys):
    path, spans = talk
    example.main([str(path), "--plot", str(tmp_path / "talk.png")])
    lines = capsys.readouterr().out.splitlines()[:-1]
    np.testing.assert_allclose(
        [[*map(float, line.split()[::3])] for line in lines], spans, atol=0.3
    )
    assert (tmp_path / "talk.png").read_bytes().startswith(b"\x89PNG")


def test_segments_bridge_pauses_and_drop_blips():
    frames = [0.4] * 5 + [0.9] * 5 + [0.1] * 2 + [0.9] + [0.4] * 7 + [0.1] * 9 + [0.9] * 3
    assert example.segments(np.array(frames)) == [(0.16, 0.64)]


@pytest.mark.parametrize("fault", ["missing", "text", "empty"])
def test_example_names_a_bad_file(fault, tmp_path, capsys):
    path = tmp_path / "bad.wav"
    if fault == "text":
        path.write_text("no audio")
    elif fault == "empty":
        soundfile.write(path, np.zeros(0), 16000)
    with pytest.raises(SystemExit):
        example.main([str(path)])
    assert f"cannot read {path}" in capsys.readouterr().err


def test_g2p_matches_pytorch_state_by_state():
    path = importlib.metadata.distribution("g2p_en").locate_file("g2p_en/checkpoint20.npz")
    with np.load(path) as file:
        stored = {k.replace("_w_", ".weight_").replace("_b_", ".bias_"): file[k] for k in file}
    model = torch.nn.ModuleDict({name: torch.nn.GRUCell(256, 256) for name in ("enc", "dec")})
    model.load_state_dict({k: torch.from_numpy(v) for k, v in stored.items() if "." in k})
    model.requires_grad_(False)
    encoder, encoder_params = interop.from_torch(stored, prefix="enc")
    decoder, decoder_params = interop.from_torch(stored, prefix="dec")

    # Letters count from 3, and 2 ends a word. Phonemes start from 2 and end with 3.
    words = ["cat", "recurrent", "activationist"]
    letters = [[ord(letter) - ord("a") + 3 for letter in word] + [2] for word in words]
    lengths = [len(row) for row in letters]
    embedded = stored["enc_emb"][[row + [0] * (max(lengths) - len(row)) for row in letters]]
    carry, states = encoder.apply(encoder_params, embedded, seq_lengths=lengths)
    decode, spoken = jax.jit(decoder.step), []
    for row, length in enumerate(lengths):
        h = None
        for t in range(length):
            h = model["enc"](torch.from_numpy(embedded[row, t]), h)
            support.assert_close(states[row, t], h)
        ours, phonemes = (carry[0][row],), [2]
        while phonemes[-1] != 3:
            x = stored["dec_emb"][phonemes[-1]]
            ours, y = decode(decoder_params, ours, x)
            h = model["dec"](torch.from_numpy(x), h)
            support.assert_close(y, h)
            phonemes.append(int(np.argmax(stored["fc_w"] @ np.asarray(y) + stored["fc_b"])))
            assert len(phonemes) < 20
        spoken.append(phonemes[1:-1])
    assert spoken[0] == [45, 8, 60]  # K AE1 T
