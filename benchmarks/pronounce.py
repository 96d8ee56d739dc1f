"""Trains the model of ``examples/pronounce.py`` in jaxrnn and in PyTorch.

Both start from the same weights and see the same batches, each in a process of its own. The
clock covers all of training, tracing and compilation included, but not imports or reading the
dictionary. One beam search then scores both sets of weights. Run it on a quiet machine.
"""

import argparse
import concurrent.futures
import itertools
import math
import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import lexicon

Trained = tuple[Any, list[float], float]  # parameters, losses, seconds
AGREEING_STEPS = 10  # later, training has amplified the differences in rounding


def train_jaxrnn(params: Any, batches: list[lexicon.Batch]) -> Trained:
    import jax
    import pronounce

    start = time.perf_counter()
    params, losses = pronounce.train(jax.device_put(params), batches, len(batches))
    return jax.device_get(params), losses, time.perf_counter() - start


def torch_model(params: Any) -> tuple[Any, list[tuple[np.ndarray, Any]]]:
    """Returns the model, and each of its parameters beside a view of its array in ``params``."""
    import torch
    from torch import nn
    from torch.nn.utils import rnn

    (letters, embedding), (width, phonemes) = params["letters"].shape, params["output"].shape

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.letters = nn.Embedding(letters, embedding)
            self.phonemes = nn.Embedding(phonemes, embedding)
            self.encoder = nn.LSTM(embedding, width, batch_first=True, bidirectional=True)
            self.memory = nn.Linear(2 * width, width, bias=False)
            self.decoder = nn.LSTMCell(embedding + width, width)
            self.hidden = nn.Linear(2 * width, width, bias=False)
            self.output = nn.Linear(width, phonemes, bias=False)

        def forward(self, word: Any, word_counts: Any, target: Any, target_counts: Any) -> Any:
            # PyTorch compiles nothing, so it can drop all padding past the batch's longest row.
            target = target[:, : target_counts.max()].long()
            packed = rnn.pack_padded_sequence(
                self.letters(word), word_counts, batch_first=True, enforce_sorted=False
            )
            ys, (h, c) = self.encoder(packed)
            memory = self.memory(rnn.pad_packed_sequence(ys, batch_first=True)[0])
            padding = torch.arange(memory.shape[1]) >= word_counts[:, None]
            previous = nn.functional.pad(target[:, :-1], (1, 0), value=lexicon.END)
            h, c, read, outputs = h[1], c[1], torch.zeros_like(h[1]), []
            for x in self.phonemes(previous).unbind(1):
                h, c = self.decoder(torch.cat([x, read], -1), (h, c))
                scores = torch.bmm(h[:, None], memory.mT).masked_fill(padding[:, None], -math.inf)
                read = torch.bmm(scores.softmax(-1), memory)[:, 0]
                outputs.append(torch.cat([h, read], -1))
            real = torch.arange(target.shape[1]) < target_counts[:, None]
            logits = self.output(self.hidden(torch.stack(outputs, 1)[real]).tanh())
            return nn.functional.cross_entropy(logits, target[real])

    model, layer = Model(), params["encoder"]["layer_0"]
    views = {f"{name}.weight": params[name] for name in ("letters", "phonemes")}
    views |= {f"{name}.weight": params[name].T for name in ("memory", "hidden", "output")}
    for name, cell in (
        ("encoder.{}_l0", layer["forward"]),
        ("encoder.{}_l0_reverse", layer["backward"]),
        ("decoder.{}", params["decoder"]),
    ):
        views[name.format("weight_ih")] = cell["input_kernel"].T
        views[name.format("weight_hh")] = cell["recurrent_kernel"].T
        views[name.format("bias_ih")] = cell["bias"]
        # Training PyTorch's second bias too would double the biases' learning rate.
        model.get_parameter(name.format("bias_hh")).requires_grad_(False).zero_()
    pairs = [(view, model.get_parameter(name)) for name, view in views.items()]
    for view, parameter in pairs:
        parameter.detach().copy_(torch.from_numpy(view))
    return model, pairs


def train_torch(params: Any, batches: list[lexicon.Batch], rate: float, max_norm: float) -> Trained:
    import torch
    from tqdm import tqdm

    model, pairs = torch_model(params)
    weights, losses = [parameter for _, parameter in pairs], []
    optimizer = torch.optim.Adam(weights, rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    start = time.perf_counter()
    for batch in tqdm(batches, "training in PyTorch"):
        loss = model(*map(torch.from_numpy, batch))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, max_norm)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - start
    for view, parameter in pairs:
        view[...] = parameter.detach().numpy()
    return params, losses, seconds


def in_new_process(train: Any, *arguments: Any) -> Trained:
    # Unpinned, PyTorch's spinning threads may share one core, which slows it many times over.
    os.environ["OMP_PROC_BIND"] = "true"
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *arguments).result()


def main() -> None:
    import jax
    import pronounce

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=pronounce.STEPS)
    parser.add_argument("--seed", type=int, default=0)
    steps, seed = vars(parser.parse_args()).values()

    known, held_out = lexicon.load()
    batches = list(itertools.islice(lexicon.batches(known, pronounce.BATCH, seed), steps))
    params = jax.tree.map(np.array, pronounce.init(jax.random.key(seed)))
    ours = in_new_process(train_jaxrnn, params, batches)
    theirs = in_new_process(
        train_torch, params, batches, pronounce.LEARNING_RATE, pronounce.MAX_NORM
    )

    first = [np.array(losses[:AGREEING_STEPS]) for _, losses, _ in (ours, theirs)]
    np.testing.assert_allclose(*first, rtol=1e-3, err_msg="The two models are not the same.")
    print(f"The first losses differ by at most {np.abs(first[0] - first[1]).max():.1e}.\n")
    print(f"| {steps} steps | Last 100 losses | Phoneme errors | Word errors | Seconds |")
    print("|---" * 5 + "|")
    for name, (params, losses, seconds) in (("jaxrnn", ours), ("PyTorch", theirs)):
        guesses = pronounce.pronounce(params, held_out, pronounce.BEAMS)
        rates = " | ".join(f"{rate:.2%}" for rate in lexicon.error_rates(guesses, held_out))
        print(f"| {name} | {np.mean(losses[-100:]):.4f} | {rates} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
