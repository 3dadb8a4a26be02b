"""The train state, and an optimizer's step on it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jgrpo.algorithms import optimizers
from jgrpo.config.sections.update import OptimizerConfig
from jgrpo.learner.stored_state import StoredState, flattened, unflattened
from jgrpo.models.decoder import Params
from jgrpo.models.layout import Layout
from jgrpo.system.plugins import Plugin


class TrainState(NamedTuple):
    params: Params
    moments: optax.ScaleByAdamState | StoredState


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The transformation that `optimizer.kind` names, between clipping and weight decay."""

    config: OptimizerConfig
    factory: Plugin

    @classmethod
    def of(cls, config: OptimizerConfig) -> "Optimizer":
        # The plugin stands for `kind`, which could be an object that `jit` cannot hash.
        factory = config.function.plugin("optimizer.kind", vars(optimizers))
        return cls(dataclasses.replace(config, kind=str(config.function)), factory)

    @property
    def is_adamw(self) -> bool:
        return self.config.kind == "adamw"

    @property
    def peak_rate(self) -> float:
        """The rate that the transformation is built with. A step scales its result to schedule."""
        return 1.0 if self.factory.is_built_in else self.config.learning_rate or 1.0

    def transformation(self) -> optax.GradientTransformation:
        config = self.config
        adam = {"b1": config.b1, "b2": config.b2, "eps": config.eps}
        more = adam if self.factory.is_built_in else {}  # A user's function keeps its defaults.
        made = self.factory.call_on("learning_rate", self.peak_rate, **more)
        with self.factory.blaming():
            if not isinstance(made, optax.GradientTransformation):
                raise TypeError(f"it must return an Optax transformation, not {made!r:.100}")
        return made

    def init(self, params: Params) -> Any:
        state = self.transformation().init(params)
        return state if self.is_adamw else StoredState(jnp.int32(0), flattened(state, state))

    def update(self, gradient: Params, moments: Any, params: Params) -> tuple[Params, Any]:
        inner = self.transformation()
        if self.is_adamw:
            return inner.update(gradient, moments, params)
        initial = inner.init(params)
        updates, state = inner.update(gradient, unflattened(moments.arrays, initial), params)
        return updates, StoredState(moments.count + 1, flattened(state, initial))

    def structure(self, params: Params) -> list[str] | None:
        """Describes the state's arrays, which a resume cannot change. None stands for AdamW's."""
        if self.is_adamw:
            return None
        arrays = [f"{x.dtype}{x.shape}" for x in jax.eval_shape(self.init, params).arrays.values()]
        # A state that holds the rate, as with `optax.inject_hyperparams`, would ignore a new one.
        holds_rate = not self.factory.is_built_in and self.uses_rate(Optimizer.init, params)
        return arrays + [f"rate {self.peak_rate}"] * holds_rate

    def uses_rate(self, function: Callable[["Optimizer", Params], Any], params: Params) -> bool:
        """Whether `function` of this optimizer traces to another program at another peak rate."""

        def program(rate: float) -> tuple:
            config = dataclasses.replace(self.config, learning_rate=rate)
            with self.factory.blaming():
                bound = functools.partial(function, dataclasses.replace(self, config=config))
                traced = jax.make_jaxpr(bound)(params)
            return str(traced), repr(traced.consts)

        return program(self.peak_rate) != program(self.peak_rate / 2)


def state_shapes(optimizer: Optimizer, params: Params, layout: Layout) -> TrainState:
    """The train state's shapes and shardings.

    An optimizer's array that has its parameter's shape is sharded like it. Others are replicated.
    """
    params = layout.describe_params(params)
    moments = jax.eval_shape(optimizer.init, params)
    if optimizer.is_adamw:
        return TrainState(params, layout.describe_params(moments))
    by_path = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(params)}
    moments = layout.describe(moments)
    state = jax.eval_shape(optimizer.transformation().init, params)
    for i, (path, x) in enumerate(jax.tree.leaves_with_path(state)):
        name = jax.tree_util.keystr(path)
        if owner := next((p for n, p in by_path.items() if n in name and p.shape == x.shape), None):
            moments.arrays[str(i)] = moments.arrays[str(i)].update(sharding=owner.sharding)
    return TrainState(params, moments)


def _shardings(optimizer: Optimizer, params: Params, layout: Layout) -> TrainState:
    return jax.tree.map(lambda x: x.sharding, state_shapes(optimizer, params, layout))


def init_state(optimizer: Optimizer, params: Params, layout: Layout) -> TrainState:
    shardings = _shardings(optimizer, params, layout).moments
    return TrainState(params, jax.jit(optimizer.init, out_shardings=shardings)(params))


def learning_rate(config: OptimizerConfig, step: int, num_steps: int) -> float:
    """The learning rate of `step`, counted from 1. Neither warmup nor decay reaches zero."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (num_steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.learning_rate * factors[config.schedule]


@functools.partial(jax.jit, static_argnames=("optimizer", "layout"), donate_argnames="state")
def apply_gradient(
    optimizer: Optimizer,
    layout: Layout,
    state: TrainState,
    gradient: Params,
    rate: Float[Array, ""],
) -> TrainState:
    """Takes one optimizer step. Norm scales and biases get no weight decay."""
    config, params = optimizer.config, state.params
    clip = optax.clip_by_global_norm(config.max_grad_norm or math.inf)
    gradient, _ = clip.update(gradient, clip.init(params))
    updates, moments = optimizer.update(gradient, state.moments, params)
    finish = optax.chain(
        optax.scale(1 / optimizer.peak_rate),
        optax.add_decayed_weights(-config.weight_decay, jax.tree.map(lambda x: x.ndim > 1, params)),
        optax.scale(rate),
    )
    updates, _ = finish.update(updates, finish.init(params), params)
    state = TrainState(optax.apply_updates(params, updates), moments)
    if layout.mesh.size == 1:
        return state
    return jax.lax.with_sharding_constraint(state, _shardings(optimizer, params, layout))
