"""Loops as their authors write them for ``lax.scan``, for the tests and the benchmark.

Each function takes the ``scan`` to use, and returns ``(run, params, xs)``. ``run(params, xs)`` is
the program, and ``xs`` is what ``vmap`` and ``shard_map`` would map over.
"""

import jax
import jax.numpy as jnp
import numpy as np


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def kalman_filter(scan, time=20, states=4, observed=2):
    params = {"move": 0.9 * np.eye(states, dtype="f") + normal(0, states, states, scale=0.02)}
    params["see"] = normal(1, observed, states)

    def run(params, ys):
        move, see = params["move"], params["see"]

        def step(belief, y):
            mean, covariance = move @ belief[0], move @ belief[1] @ move.T + 0.1 * jnp.eye(states)
            spread = see @ covariance @ see.T + jnp.eye(observed)
            gain = jnp.linalg.solve(spread, see @ covariance).T
            mean += gain @ (y - see @ mean)
            return (mean, covariance - gain @ spread @ gain.T), mean

        return scan(step, (jnp.zeros(states) + 0 * ys[0, 0], jnp.eye(states) + 0 * ys[0, 0]), ys)

    return run, params, normal(2, time, observed)


def lorenz_ode(scan, time=20):
    """Runge-Kutta steps, with no inputs and with the time as a Python number in the carry."""

    def run(params, start):
        def slope(v):
            x, y, z = v
            return jnp.stack([params[0] * (y - x), x * (params[1] - z) - y, x * y - params[2] * z])

        def step(state, _):
            (t, v), dt = state, 0.002
            k1 = slope(v)
            k2 = slope(v + dt / 2 * k1)
            k3 = slope(v + dt / 2 * k2)
            return (t + dt, v + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(v + dt * k3))), v

        return scan(step, (0.0, start), None, length=time)

    return run, np.float32([10, 14, 8 / 3]), normal(0, 3)


def discounted_returns(scan, time=20, batch=6):
    def run(discount, rewards):
        def step(following, now):
            total = now[0] + discount * jnp.where(now[1], 0, following)
            return total, total

        return scan(step, jnp.zeros_like(rewards[0]), (rewards, rewards > 1.5), reverse=True)

    return run, np.float32(0.97), normal(0, time, batch)


def stacked_layers(scan, time=4, batch=6, width=16):
    """The scanned axis is depth, and the inputs are weights."""

    def run(layers, x):
        return scan(lambda h, layer: (h + jnp.tanh(h @ layer[0] + layer[1][None]), None), x, layers)

    layers = normal(0, time, width, width, scale=width**-0.5), normal(1, time, width)
    return run, layers, normal(2, batch, width)


def _elman(params, h, x):
    return jnp.tanh(x @ params["w"] + h @ params["u"])


def _elman_params(inputs=5, width=12):
    return {"w": normal(0, inputs, width, scale=0.4), "u": normal(1, width, width, scale=0.25)}


def one_row(scan):
    def run(params, xs):
        return scan(lambda h, x: (_elman(params, h, x),) * 2, 0 * (xs[0] @ params["w"]), xs)

    return run, _elman_params(), normal(2, 7, 5)


def key_counter_and_loss(scan):
    """A batch as large as the state is wide, with a carried key, a counter and a summed loss."""

    def run(params, xs):
        def step(state, x):
            h, key, count, loss = state
            key, own = jax.random.split(key)
            h = _elman(params, h, x) + 0.1 * jax.random.normal(own, h.shape) / (1 + count)
            return (h, key, count + 1, loss + jnp.mean((h[:, :5] - x) ** 2)), (h, count, h.mean(0))

        h = 0 * (xs[0] @ params["w"])
        (h, key, *rest), ys = scan(step, (h, jax.random.key(3), 0, h.sum()), xs, reverse=True)
        return (h, jax.random.key_data(key), *rest), ys

    return run, _elman_params(), normal(2, 7, 12, 5)


def free_running(scan):
    """No inputs, two batch axes, and Python numbers in the carry."""

    def run(params, start):
        def step(state, _):
            h, t, gain = state
            h = _elman(params, gain * h, jnp.sin(t + h[..., :5]))
            return (h, t + 0.5, gain), {"h": h, "t": t}

        return scan(step, (start, 0.0, 0.9), None, length=6)

    return run, _elman_params(), normal(2, 2, 3, 12)


NETWORKS = (one_row, key_counter_and_loss, free_running)
OTHERS = (kalman_filter, lorenz_ode, discounted_returns, stacked_layers)
