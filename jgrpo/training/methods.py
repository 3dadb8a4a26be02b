"""The named methods of `loss.kind`, as settings of the one loss and of the advantages."""

from typing import Literal, NamedTuple

from jgrpo.config.schema import LossConfig
from jgrpo.ops.losses import Denominator, Objective


class Method(NamedTuple):
    surrogate: Literal["ppo", "gspo", "cispo"]
    clip_low: float
    clip_high: float
    denominator: Denominator
    advantages: Literal["standard", "centered"]


_ASYNC_CAP = 2.0  # Stale tokens come from another policy, which the weights correct for.
_METHODS = {
    "grpo": Method("ppo", 0.2, 0.2, "sequence", "standard"),
    "dapo": Method("ppo", 0.2, 0.28, "token", "standard"),
    "dr_grpo": Method("ppo", 0.2, 0.2, "constant", "centered"),
    "gspo": Method("gspo", 3e-4, 4e-4, "sequence", "standard"),
    "cispo": Method("cispo", 1.0, 0.28, "token", "standard"),
}


def method_of(config: LossConfig) -> Method:
    """`loss.kind`'s settings, with those that the user set in their place."""
    given = {name: getattr(config, name) for name in Method._fields[1:]}
    return _METHODS[config.kind]._replace(**{k: v for k, v in given.items() if v is not None})


def objective_of(config: LossConfig, max_new_tokens: int, *, is_async: bool = False) -> Objective:
    method = method_of(config)
    cap = _ASYNC_CAP * is_async if config.importance_cap is None else config.importance_cap
    return Objective(
        surrogate=method.surrogate,
        clip_low=method.clip_low,
        clip_high=method.clip_high,
        denominator=method.denominator,
        constant_length=max_new_tokens,
        kl_coef=config.kl_coef,
        kl_estimator=config.kl_estimator,
        importance_cap=cap or None,
    )
