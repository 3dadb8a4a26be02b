"""A run's loss, advantage estimator, optimizer and callbacks: loaded, and rehearsed early."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import optax

from jgrpo.algorithms import advantages
from jgrpo.algorithms.estimator import Estimator, Scores
from jgrpo.config.functions import forget_files
from jgrpo.config.idle import idle_with_functions
from jgrpo.config.schema import Config
from jgrpo.learner.objective import Rehearsal, objective_of
from jgrpo.learner.optimizer import Optimizer
from jgrpo.models.decoder import Params
from jgrpo.ops.losses import Objective
from jgrpo.system import log
from jgrpo.system.plugins import Plugin
from jgrpo.training.callbacks import check_arguments


class Algorithm(NamedTuple):
    objective: Objective
    estimator: Estimator
    optimizer: Optimizer
    callbacks: list[Plugin]
    needs_reference: bool  # Whether the loss reads the initial model's logprobs.
    code_sha256: dict[str, str]  # Of the user's functions, by key.


def algorithm_of(config: Config, trained_shapes: Params) -> Algorithm:
    """Runs the user's functions on made-up input, so that a mistake shows before weights load."""
    keys = config.loss.function, config.loss.estimator, config.optimizer.function
    forget_files([*keys, *config.callback_functions])
    objective = objective_of(
        config.loss,
        config.rollout.max_new_tokens,
        is_off_policy=config.lag > 0 or config.rollout.engine == "vllm",
        sampler_is_old=bool(config.atropos.url),
    )
    loss = objective.surrogate
    assert isinstance(loss, Plugin)
    function = config.loss.estimator.plugin("loss.advantages", vars(advantages))
    estimator = Estimator(function, config.loss.advantage_eps)
    optimizer = Optimizer.of(config.optimizer)
    callbacks = [function.plugin("callbacks") for function in config.callback_functions]
    for callback in callbacks:
        check_arguments(callback)

    ignored: list[str] = []
    needs_reference = bool(objective.kl_coef)
    if not loss.is_built_in or config.loss.function.options:
        with loss.blaming():
            rehearsal = Rehearsal(objective)
            needs_reference |= rehearsal.reads_reference
            ignored += () if loss.is_built_in else rehearsal.ignored_keys()
            _warn_of_packing(list(rehearsal.depends_on_packing()))
    ignored += _rehearse_optimizer(optimizer, trained_shapes)
    _warn_of_ignored(config, ignored)

    plugins = loss, estimator.function, optimizer.factory
    hashes = {plugin.key: plugin.sha256 for plugin in plugins if not plugin.is_built_in}
    # A changed callback restarts a stopped run, so only its body and defaults count.
    if callbacks:
        hashes["callbacks"] = " ".join(callback.body_sha256 for callback in callbacks)
    return Algorithm(objective, estimator, optimizer, callbacks, needs_reference, hashes)


def _warn_of_packing(results: list[str]) -> None:
    if results:
        log.warning(
            "loss.kind's %s will depend on how responses are packed: the function seems to reduce "
            "over a whole array, which holds padding and several responses. Use sequence_mean or "
            "sequence_sum, and return arrays, which jgrpo averages",
            " and ".join(results),
        )


def rehearse_estimator(config: Config, estimator: Estimator, verifiers: Iterable[str]) -> None:
    """Calls the estimator on made-up groups. The data's `verifiers` name some of their scores."""
    reward, size = config.reward, config.rollout.group_size
    names = [*verifiers, *(function.name for function in reward.functions)]
    names += ["format"] * (reward.format == "add") + ["overlong"] * bool(reward.overlong_buffer)
    lengths = np.linspace(1, config.rollout.max_new_tokens, size).astype(int).tolist()
    truncated = [length == config.rollout.max_new_tokens for length in lengths]
    groups = [
        Scores(
            rewards, lengths, truncated, dict.fromkeys(names, rewards), dict.fromkeys(names, 1.0)
        )
        for rewards in np.eye(2, size).tolist()
    ]
    results = estimator.advantages(groups, step=1)
    if not estimator.function.is_built_in:
        other = estimator._replace(eps=estimator.eps + 1).advantages(groups, step=1)
        _warn_of_ignored(config, ["loss.advantage_eps"] * (other == results))


def _rehearse_optimizer(optimizer: Optimizer, params: Params) -> Iterator[str]:
    """Traces an update of the model's shapes, and yields the keys that it ignores."""

    def step(optimizer: Optimizer, params: Params) -> tuple:
        updates, state = optimizer.update(params, optimizer.init(params), params)
        return optax.apply_updates(params, updates), state

    if optimizer.factory.is_built_in:
        optimizer.transformation()  # Checks its options.
    elif not optimizer.uses_rate(step, params):
        yield "optimizer.learning_rate"


def _warn_of_ignored(config: Config, keys: list[str]) -> None:
    for line in idle_with_functions(config, keys):
        log.warning("%s", line)
