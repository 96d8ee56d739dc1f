"""Finds the speech in a recording with the pretrained Silero model, in JAX.

    pip install ".[examples]" && pip install --no-deps silero-vad
    python examples/voice_activity.py talk.wav --plot talk.png

The weights are those of the package ``silero-vad`` (Silero Team, MIT licence), which is never
imported. Its LSTM comes in through ``jaxrnn.interop``. The layers around it look at one 32 ms
frame at a time, so they run on all frames at once and only the LSTM walks through time.
"""

import argparse
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import soundfile
from jaxtyping import Array, ArrayLike, Float
from matplotlib.figure import Figure
from safetensors.numpy import load_file
from scipy.signal import resample_poly

from jaxrnn import Stack, interop

RATE = 16_000
FRAME = 512  # samples per probability
CONTEXT = 64  # samples before a frame that it also sees
BLOCK = 1024  # frames per call, which bounds the memory that a long recording needs
CONVOLUTION_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}

Weights = dict[str, Any]


class Stream(NamedTuple):
    """What one chunk of audio hands to the next."""

    context: Float[Array, " context"]
    carry: Any


def packaged(name: str) -> Path:
    """Finds one of silero-vad's model files without importing the package, which needs PyTorch."""
    package = importlib.metadata.distribution("silero-vad")
    return Path(str(package.locate_file(f"silero_vad/data/{name}")))


def load_model() -> tuple[Stack, Weights]:
    """Returns the LSTM, and all the weights, with the LSTM's under ``"lstm"``."""
    state = load_file(packaged("silero_vad_16k.safetensors"))
    net, lstm = interop.from_torch(state, prefix="lstm_cell")
    return net, {k: v for k, v in state.items() if not k.startswith("lstm_cell.")} | {"lstm": lstm}


def encode(weights: Weights, windows: Float[Array, "frames samples"]) -> Float[Array, "frames 128"]:
    """Describes each frame: a short spectrogram, shrunk to one column by four convolutions."""
    x = jnp.pad(windows, ((0, 0), (0, CONTEXT)), mode="reflect")[:, None]
    x = jax.lax.conv(x, weights["stft_conv.weight"], (128,), "VALID")
    x = jnp.hypot(*jnp.split(x, 2, axis=1))  # the real parts, then the imaginary ones
    for name, stride in CONVOLUTION_STRIDES.items():
        x = jax.lax.conv_general_dilated(x, weights[f"{name}.weight"], (stride,), [(1, 1)])
        x = jax.nn.relu(x + weights[f"{name}.bias"][None, :, None])
    return x[..., 0]


def start(net: Stack) -> Stream:
    """Returns the state before any audio."""
    return Stream(jnp.zeros(CONTEXT, jnp.float32), net.initial_carry(()))


@jax.jit(static_argnums=0)
def listen(
    net: Stack, weights: Weights, stream: Stream, chunk: Float[ArrayLike, " samples"]
) -> tuple[Stream, Float[Array, " frames"]]:
    """Returns the probability of speech in each frame of a chunk of whole frames."""
    frames = jnp.reshape(chunk, (-1, FRAME))
    contexts = jnp.concatenate([stream.context[None], frames[:, -CONTEXT:]])
    features = encode(weights, jnp.concatenate([contexts[:-1], frames], axis=1))
    carry, hidden = net.apply(weights["lstm"], features, initial_carry=stream.carry)
    logits = jax.nn.relu(hidden) @ weights["final_conv.weight"][0, :, 0]
    return Stream(contexts[-1], carry), jax.nn.sigmoid(logits + weights["final_conv.bias"][0])


def speech_probabilities(
    net: Stack, weights: Weights, audio: np.ndarray, block: int = BLOCK
) -> np.ndarray:
    """Returns a probability per frame of a recording, fed to the model ``block`` frames a call."""
    chunks = np.pad(audio, (0, -len(audio) % (block * FRAME))).reshape(-1, block * FRAME)
    stream, found = start(net), np.empty((len(chunks), block), np.float32)
    for index, chunk in enumerate(chunks):
        stream, found[index] = listen(net, weights, stream, chunk)
    return found.ravel()[: -(-len(audio) // FRAME)]


def segments(
    probabilities: np.ndarray, threshold: float = 0.5, pause: float = 0.1, shortest: float = 0.25
) -> list[tuple[float, float]]:
    """Returns the stretches of speech, in seconds.

    Speech begins at ``threshold`` and lasts until the probability falls below 0.7 of it. Gaps
    under ``pause`` seconds are bridged, and stretches under ``shortest`` seconds are left out.
    """
    found: list[tuple[float, float]] = []
    speaking = False
    for index, probability in enumerate(probabilities):
        speaking = probability >= threshold * (0.7 if speaking else 1)
        if speaking:
            begin, end = index * FRAME / RATE, (index + 1) * FRAME / RATE
            if found and begin - found[-1][1] < pause:
                begin = found.pop()[0]
            found.append((begin, end))
    return [(begin, end) for begin, end in found if end - begin >= shortest]


def read_audio(path: Path) -> np.ndarray:
    """Reads a recording as one channel at the model's rate."""
    with path.open("rb") as file:
        audio, rate = soundfile.read(file, dtype="float32", always_2d=True)
    if not len(audio) or not np.isfinite(audio).all():
        raise ValueError("it must hold at least one sample, and only finite ones")
    return resample_poly(audio.mean(axis=1), RATE, rate).astype(np.float32)


def plot(probabilities: np.ndarray, speech: list[tuple[float, float]], path: Path) -> None:
    """Draws the probability over time, with the speech shaded."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes = figure.subplots()
    axes.stairs(probabilities, np.arange(len(probabilities) + 1) * FRAME / RATE)
    for begin, end in speech:
        axes.axvspan(begin, end, alpha=0.15)
    axes.set(xlabel="time (s)", ylabel="probability of speech", ylim=(0, 1.05), xmargin=0)
    figure.savefig(path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Prints the stretches of speech in a recording.")
    parser.add_argument("wav", type=Path, help="a recording of any rate and number of channels")
    parser.add_argument("--plot", type=Path, default=Path("voice_activity.png"), help="the figure")
    parser.add_argument("--threshold", type=float, default=0.5, help="where speech begins")
    args = parser.parse_args(arguments)
    if not 0 < args.threshold < 1:
        parser.error(f"--threshold must be between 0 and 1, got {args.threshold}")
    try:
        audio = read_audio(args.wav)
    except soundfile.LibsndfileError as error:
        parser.error(f"cannot read {args.wav}: {error.error_string}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.wav}: {error}")
    try:
        net, weights = load_model()
    except importlib.metadata.PackageNotFoundError:
        parser.error("the weights are missing: pip install --no-deps silero-vad")

    probabilities = speech_probabilities(net, weights, audio)
    speech = segments(probabilities, args.threshold)
    duration = len(audio) / RATE
    for begin, end in speech:
        print(f"{begin:8.2f} s to {min(end, duration):8.2f} s")
    try:
        plot(probabilities, speech, args.plot)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {args.plot}: {error}")
    print(f"Stretches of speech in {duration:.2f} s: {len(speech)}. Plot: {args.plot}")


if __name__ == "__main__":
    main()
