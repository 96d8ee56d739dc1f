"""The recurrences in plain NumPy, one sequence and one step at a time.

Nothing here comes from the library. It computes in float64, or in complex128 when a derivative is
wanted: for real-analytic f, Im f(x + ihv) / h is the derivative along v, with no cancellation.
"""

import jax
import numpy as np


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def relu(x):
    return np.where(x.real > 0, x, 0)


def bound(x, clip):
    return x if clip is None else np.where(abs(x.real) > clip, np.sign(x.real) * clip, x)


def lstm(*, coupled=False, clip=None, gate=sigmoid, candidate=np.tanh, cell=np.tanh):
    def step(p, carry, x):
        c, h = carry
        z = x @ p["input_kernel"] + h @ p["recurrent_kernel"] + p.get("bias", 0)
        z = z.reshape(4, -1)
        peep = p.get("peephole", np.zeros(3))
        i = gate(bound(z[0] + peep[0] * c, clip))
        f = 1 - i if coupled else gate(bound(z[1] + peep[1] * c, clip))
        c = f * c + i * candidate(bound(z[2], clip))
        h = gate(bound(z[3] + peep[2] * c, clip)) * cell(c)
        if "projection_kernel" in p:
            h = h @ p["projection_kernel"]
        return (c, h), h

    return step


def gru(*, reset_after=True, clip=None, gate=sigmoid, candidate=np.tanh):
    def step(p, h, x):
        a = (x @ p["input_kernel"] + p.get("bias", 0)).reshape(3, -1)
        u = p["recurrent_kernel"].reshape(len(h), 3, -1)
        r, z = (gate(bound(a[k] + h @ u[:, k], clip)) for k in (0, 1))
        past = r * (h @ u[:, 2] + p.get("candidate_bias", 0)) if reset_after else (r * h) @ u[:, 2]
        n = candidate(bound(a[2] + past, clip))
        h = n + z * (h - n)
        return h, h

    return step


def simple(*, clip=None, activation=np.tanh):
    def step(p, h, x):
        z = x @ p["input_kernel"] + h @ p["recurrent_kernel"] + p.get("bias", 0)
        h = activation(bound(z, clip))
        return h, h

    return step


def _by_head(v, kernel):
    """Multiplies by the block-diagonal matrix that ``kernel`` stands for."""
    width = len(kernel)
    heads = np.arange(kernel.shape[1]) % len(v) // width
    return (v.reshape(-1, width)[heads] * kernel.T).sum(-1)


def slstm(p, carry, x):
    """The paper's equations before they are stabilised, on a carry of (c, n, h)."""
    c, n, h = carry
    z = (x @ p["input_kernel"] + _by_head(h, p["recurrent_kernel"]) + p["bias"]).reshape(4, -1)
    i, f = np.exp(z[0]), sigmoid(z[1])
    c, n = f * c + i * np.tanh(z[2]), f * n + i
    h = sigmoid(z[3]) * c / n
    return (c, n, h), h


def rglru(p, h, x):
    u = x @ p["input_kernel"]
    i, r = sigmoid(_by_head(u, p["gate_kernel"]) + p["bias"]).reshape(2, -1)
    a = sigmoid(-p["decay"]) ** (8 * r)
    h = a * h + np.sqrt(1 - a * a) * i * u
    return h, h


def cfc(p, h, x):
    values, gap = x if isinstance(x, tuple) else (x, 1)
    hidden = values @ p["input_kernel"] + h @ p["recurrent_kernel"] + p["bias"]
    z = (1.7159 * np.tanh(0.666 * hidden) @ p["kernel_1"] + p["bias_1"]).reshape(4, -1)
    h = np.tanh(z[0]) + sigmoid(z[2] * gap + z[3]) * (np.tanh(z[1]) - np.tanh(z[0]))
    return h, h


def _stack(trees):
    return jax.tree.map(lambda *v: np.stack(v), *trees)


def _row(tree, index):
    return jax.tree.map(lambda v: v[index], tree)


def _plain(carry, like):
    return jax.tree.structure(like).unflatten(jax.tree.leaves(carry))


def unroll(step, params, xs, real, resets, initial, reset, reverse=False):
    """Returns (final carry, outputs, carry at every step), for (batch, time, ...) inputs."""
    rows = []
    for b in range(len(real)):
        segments = []
        for t in np.flatnonzero(real[b]):
            if resets[b, t] or not segments:
                segments.append([])
            segments[-1].append(t)
        if reverse:
            segments = [segment[::-1] for segment in segments[::-1]]

        carry, ys, carries = _row(initial, b), {}, {}
        for number, segment in enumerate(segments):
            if number or (not reverse and resets[b, segment[0]]):
                carry = _row(reset, b)
            for t in segment:
                carry, ys[t] = step(params, carry, _row(xs, (b, t)))
                carries[t] = carry = _plain(carry, initial)

        held, times = _row(initial, b), range(real.shape[1])
        for t in times[::-1] if reverse else times:
            held = carries.setdefault(t, held)
        ones = jax.tree.map(np.ones_like, _row(xs, (b, 0)))
        zero = jax.tree.map(np.zeros_like, step(params, held, ones)[1])
        every = _stack([carries[t] for t in times])
        rows.append((carry, _stack([ys.get(t, zero) for t in times]), every))
    return _stack(rows)


def widen(tree):
    return jax.tree.map(lambda v: np.asarray(v).astype(np.float64), tree)


def directional_derivative(f, point, direction):
    """The derivative of the scalar ``f`` at the pytree ``point`` along ``direction``."""
    return f(jax.tree.map(lambda x, v: x + 1e-30j * v, point, direction)).imag / 1e-30
