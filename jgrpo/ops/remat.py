"""Rematerialisation: computing a layer, or a part of it, again in the backward pass."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

# `layer(params, x, *constants)`, whose first result is the next layer's `x`.
Layer: TypeAlias = Callable[..., tuple[Array, Any]]


def rematerialised(layer: Layer) -> Layer:
    """Like `jax.checkpoint`, but it also frees each layer's activations on a CPU.

    The CPU's compiler removes barriers before it schedules, and in JAX 0.10 it then interleaves the
    layers of a deep model. It cannot move work out of a conditional.
    """
    run = jax.custom_vjp(lambda params, x, constants: layer(params, x, *constants))

    def backward(saved: tuple, cotangents: tuple[Array, Any]) -> tuple:
        (*inputs, constants), cotangents = jax.lax.optimization_barrier((saved, cotangents))

        def gradients() -> tuple:
            return jax.vjp(lambda *inputs: layer(*inputs, *constants), *inputs)[1](cotangents)

        def in_a_conditional() -> tuple:
            def spoilt() -> tuple:
                return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), tuple(inputs))

            return jax.lax.cond(jnp.isnan(cotangents[0]).any(), spoilt, gradients)

        return *jax.lax.platform_dependent(cpu=in_a_conditional, default=gradients), None

    run.defvjp(lambda *inputs: (run(*inputs), inputs), backward)
    return lambda params, x, *constants: run(params, x, constants)


@jax.custom_vjp
def weights_first(weights: Any, x: Array) -> tuple[Any, Array]:
    """The identity. Its backward pass waits for the weights' gradients before it hands on x's."""
    return weights, x


weights_first.defvjp(lambda *both: (both, None), lambda _, d: jax.lax.optimization_barrier(d))


@jax.custom_vjp
def swiglu(gate: Array, up: Array) -> Array:
    """`silu(gate) * up`. It keeps only its inputs for the backward pass, and not four arrays."""
    return jax.nn.silu(gate) * up


def _swiglu_backward(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    gate, up = inputs
    # Depending on the cotangent keeps the compiler from computing this early, and so holding it.
    sigmoid = jax.nn.sigmoid(gate + 0 * cotangent)
    return cotangent * up * sigmoid * (1 + gate * (1 - sigmoid)), cotangent * gate * sigmoid


swiglu.defvjp(lambda *inputs: (swiglu(*inputs), inputs), _swiglu_backward)


def _geglu(gate: Array, up: Array) -> Array:
    """`gelu(gate) * up`, with the tanh approximation. Like `swiglu`, it keeps only its inputs."""
    return jax.nn.gelu(gate, approximate=True) * up


def _geglu_backward(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    gate, up = inputs
    return jax.vjp(_geglu, gate + 0 * cotangent, up)[1](cotangent)


geglu = jax.custom_vjp(_geglu)
geglu.defvjp(lambda *inputs: (_geglu(*inputs), inputs), _geglu_backward)
