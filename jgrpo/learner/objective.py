"""Building the objective from the `loss` keys, and rehearsing its loss function on tiny arrays."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, Float, Int

from jgrpo.algorithms.methods import METHODS
from jgrpo.config.sections.update import LossConfig
from jgrpo.ops.losses import Logprobs, Objective, Totals, policy_loss
from jgrpo.ops.surrogates import SURROGATES

_OFF_POLICY_CAP = 2.0  # The default importance cap for stale samples or an external engine.

# The same three responses, of 2, 3 and 4 tokens, packed in two ways.
_PACKINGS = (
    np.array([[0, 0, 1, 1, 1, -1, -1], [0, 0, 0, 0, -1, -1, -1]]),
    np.array([[0, 0, -1, -1, -1, -1, -1], [0, 0, 0, 1, 1, 1, 1], [-1] * 7]),
)


def objective_of(
    config: LossConfig,
    max_new_tokens: int,
    *,
    is_off_policy: bool = False,
    sampler_is_old: bool = False,
) -> Objective:
    method, cap = config.method, config.importance_cap
    if cap is None:
        cap = _OFF_POLICY_CAP * (is_off_policy or config.importance_mode != "token_truncate")
    built_ins = {name: SURROGATES[entry.surrogate] for name, entry in METHODS.items()}
    return Objective(
        surrogate=config.function.plugin("loss.kind", built_ins),
        clip_low=method.clip_low,
        clip_high=method.clip_high,
        denominator=method.denominator,
        constant_length=max_new_tokens,
        kl_coef=config.kl_coef,
        kl_estimator=config.kl_estimator,
        importance_cap=cap or None,
        sampler_is_old=sampler_is_old,
        importance_mode=config.importance_mode,
        off_policy_threshold=config.off_policy_threshold,
        entropy_coef=config.entropy_coef,
        top_entropy_fraction=config.top_entropy_fraction,
    )


class Rehearsal:
    """What a loss function shows on made-up responses. Building one raises whatever it raises."""

    def __init__(self, objective: Objective) -> None:
        self._objective = Objective(
            surrogate=objective.surrogate,
            clip_low=objective.clip_low,
            clip_high=objective.clip_high,
        )
        self._program = _trace(self._objective)

    @property
    def reads_reference(self) -> bool:
        reference = self._program.jaxpr.invars[Logprobs._fields.index("reference")]
        # `policy_loss` itself masks every input, so look at what the results depend on.
        needed = {id(variable) for variable in self._program.jaxpr.outvars}
        for equation in reversed(self._program.jaxpr.eqns):
            if needed & set(map(id, equation.outvars)):
                needed.update(map(id, equation.invars))
        return id(reference) in needed

    def ignored_keys(self) -> Iterator[str]:
        for name in ("clip_low", "clip_high"):
            changed = {name: getattr(self._objective, name) / 2 + 0.0123}
            if str(_trace(dataclasses.replace(self._objective, **changed))) == str(self._program):
                yield f"loss.{name}"

    def depends_on_packing(self) -> Iterator[str]:
        """Yields the names of the results that change when the same responses are repacked."""
        run = jax.jit(functools.partial(_results, self._objective))
        (first, gradient), (second, other) = (jax.device_get(run(*_made_up(p))) for p in _PACKINGS)
        first["loss"] = np.append(first["loss"], gradient[_PACKINGS[0] >= 0])
        second["loss"] = np.append(second["loss"], other[_PACKINGS[1] >= 0])
        for name, value in first.items():
            if not np.allclose(value, second[name], rtol=1e-4, atol=1e-6, equal_nan=True):
                yield name


def _made_up(
    sequences: Int[np.ndarray, "B N"],
) -> tuple[Logprobs, Float[np.ndarray, "B N"], Int[np.ndarray, "B N"]]:
    def packed(values: Float[np.ndarray, " tokens"]) -> Float[np.ndarray, "B N"]:
        array = np.zeros(sequences.shape, np.float32)
        array[sequences >= 0] = values
        return array

    rng = np.random.default_rng(0)
    signs = [1 if name == "entropy" else -1 for name in Logprobs._fields]
    logprobs = Logprobs._make(packed(sign * rng.uniform(0.5, 1.5, 9)) for sign in signs)
    return logprobs, packed(np.repeat([1.5, -0.5, -1.0], [2, 3, 4])), sequences


def _results(
    objective: Objective,
    logprobs: Logprobs,
    advantages: Float[Array, "B N"],
    sequences: Int[Array, "B N"],
) -> tuple[dict[str, Float[Array, ""]], Float[Array, "B N"]]:
    """Returns the loss with its metrics, and its gradient for the new logprobs."""

    def loss(new: Float[Array, "B N"]) -> tuple:
        inputs = logprobs._replace(new=new), advantages, sequences, Totals(9.0, 3.0)
        return policy_loss(*inputs, objective=objective)

    (value, metrics), gradient = jax.value_and_grad(loss, has_aux=True)(logprobs.new)
    return metrics | {"loss": value}, gradient


def _trace(objective: Objective) -> ClosedJaxpr:
    return jax.make_jaxpr(functools.partial(_results, objective))(*_made_up(_PACKINGS[0]))
