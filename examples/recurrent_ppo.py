"""PPO (Schulman et al., 2017) with a GRU, on a task that cannot be done without memory.

In gymnax's MemoryChain the agent sees a bit at the start of an episode, and earns 1 or -1 for
repeating it at the end. It acts with ``step`` and learns from whole rollouts with ``resets``.
Several seeds train at once under ``vmap``.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from matplotlib.figure import Figure
from tqdm import trange

import jaxrnn

WIDTH, ENVS, HORIZON, EPOCHS = 32, 16, 32, 4
DISCOUNT, GAE_LAMBDA, CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.99, 0.95, 0.2, 0.5, 0.01
ENV, _ = gymnax.make("MemoryChain-bsuite")
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-3))


class Agent(nn.Module):
    """Gives the logits of the actions, and the value of the state."""

    def setup(self) -> None:
        self.gru = jaxrnn.linen.GRU(WIDTH, time_major=True)
        self.head = nn.Dense(ENV.num_actions + 1, kernel_init=nn.initializers.normal(0.01))

    def __call__(self, carry: Any, observations: Array, resets: Array) -> tuple[Array, Array]:
        _, ys = self.gru(observations, initial_carry=carry, resets=resets)
        return self.read(ys)

    def step(self, carry: Any, observation: Array, resets: Array) -> tuple[Any, Array, Array]:
        carry, y = self.gru.step(carry, observation, resets=resets)
        return carry, *self.read(y)

    def initial_carry(self) -> Any:
        return self.gru.initial_carry((ENVS,))

    def read(self, y: Array) -> tuple[Array, Array]:
        outputs = self.head(y)
        return outputs[..., :-1], outputs[..., -1]


class Actor(NamedTuple):
    """What one step of acting hands to the next."""

    carry: Any
    env_state: Any
    observation: Float[Array, "envs features"]
    reset: Bool[Array, " envs"]


class Rollout(NamedTuple):
    observations: Float[Array, "time envs features"]
    resets: Bool[Array, "time envs"]
    actions: Int[Array, "time envs"]
    log_probs: Float[Array, "time envs"]
    values: Float[Array, "time envs"]
    rewards: Float[Array, "time envs"]
    dones: Bool[Array, "time envs"]


class Learner(NamedTuple):
    """One seed's whole state."""

    params: Any
    optimizer_state: Any
    actor: Actor
    key: Array


def start(seed: Array) -> Learner:
    params_key, env_key, key = jax.random.split(jax.random.key(seed), 3)
    observation, env_state = jax.vmap(ENV.reset)(jax.random.split(env_key, ENVS))
    reset = jnp.ones(ENVS, bool)
    params = Agent().init(params_key, None, observation[None], reset[None])
    actor = Actor(Agent().apply(params, method="initial_carry"), env_state, observation, reset)
    return Learner(params, OPTIMIZER.init(params), actor, key)


def log_prob(logits: Array, actions: Array) -> Array:
    return -optax.softmax_cross_entropy_with_integer_labels(logits, actions)


def collect(params: Any, actor: Actor, key: Array, forgets: Array) -> tuple[Actor, Rollout]:
    """Acts for ``HORIZON`` steps. An agent that ``forgets`` is reset at every one of them."""

    def act(actor: Actor, key: Array) -> tuple[Actor, Rollout]:
        carry, env_state, seen, reset = actor
        carry, logits, value = Agent().apply(params, carry, seen, reset, method="step")
        keys = jax.random.split(key, ENVS + 1)
        action = jax.random.categorical(keys[0], logits)
        observation, env_state, reward, terminated, truncated, _ = jax.vmap(ENV.step)(
            keys[1:], env_state, action
        )
        done = terminated | truncated
        # This step's `done` is the next step's reset: its observation opens a new episode.
        actor = Actor(carry, env_state, observation, done | forgets)
        return actor, Rollout(seen, reset, action, log_prob(logits, action), value, reward, done)

    return jax.lax.scan(act, actor, jax.random.split(key, HORIZON))


def estimate_advantages(rollout: Rollout, last_value: Array) -> Float[Array, "time envs"]:
    """Generalised advantage estimation."""
    discounts = DISCOUNT * ~rollout.dones
    next_values = jnp.concatenate([rollout.values[1:], last_value[None]])
    surprises = rollout.rewards + discounts * next_values - rollout.values

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        surprise, discount = step
        advantage = surprise + GAE_LAMBDA * discount * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros(ENVS), (surprises, discounts), reverse=True)[1]


def loss(params: Any, carry: Any, rollout: Rollout, advantages: Array) -> Array:
    """PPO's clipped objective. ``carry`` is the one that the rollout began with."""
    logits, values = Agent().apply(params, carry, rollout.observations, rollout.resets)
    ratio = jnp.exp(log_prob(logits, rollout.actions) - rollout.log_probs)
    scaled = jax.nn.standardize(advantages, axis=(0, 1))
    gain = jnp.minimum(ratio * scaled, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * scaled)
    value_error = optax.squared_error(values, rollout.values + advantages)
    entropy = optax.softmax_cross_entropy(logits, jax.nn.softmax(logits))
    return jnp.mean(VALUE_WEIGHT * value_error - gain - ENTROPY_WEIGHT * entropy)


def update(learner: Learner, forgets: Array) -> tuple[Learner, Array]:
    """Collects a rollout and learns from it. Also returns its episodes' mean return."""
    params, optimizer_state, before, key = learner
    key, rollout_key = jax.random.split(key)
    after, rollout = collect(params, before, rollout_key, forgets)
    *_, value = Agent().apply(params, after.carry, after.observation, after.reset, method="step")
    advantages = estimate_advantages(rollout, value)

    def epoch(_: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        params, optimizer_state = state
        gradients = jax.grad(loss)(params, before.carry, rollout, advantages)
        updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state

    params, optimizer_state = jax.lax.fori_loop(0, EPOCHS, epoch, (params, optimizer_state))
    # An episode's only reward comes on its last step.
    mean_return = rollout.rewards.sum() / rollout.dones.sum()
    return Learner(params, optimizer_state, after, key), mean_return


def main(steps: int, seeds: int, plot: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    first = jax.jit(jax.vmap(start))(np.arange(seeds))
    update_all = jax.jit(jax.vmap(update, in_axes=(0, None)))
    taken = np.arange(0, steps, ENVS * HORIZON) + ENVS * HORIZON
    for name, forgets in (("recurrent", False), ("memoryless", True)):
        learners, history = first, []
        for _ in (bar := trange(len(taken), desc=name)):
            learners, returns = update_all(learners, forgets)
            history.append(np.asarray(returns))
            bar.set_postfix(mean_return=f"{history[-1].mean():.2f}", refresh=False)
        final = np.mean(history[-5:], axis=0)
        print(f"{name}: return {final.mean():.2f}; by seed", *(f"{r:.2f}" for r in final))
        axes.plot(taken, np.mean(history, axis=1), label=name)
        axes.fill_between(taken, np.min(history, axis=1), np.max(history, axis=1), alpha=0.2)
    title = f"MemoryChain: mean and range of {seeds} seeds"
    axes.set(title=title, xlabel="environment steps", ylabel="return")
    axes.legend()
    figure.savefig(plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000, help="environment steps per seed")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--plot", type=Path, default=Path("recurrent_ppo.png"))
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    main(**vars(arguments))
