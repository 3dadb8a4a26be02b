"""Finds settings that have an effect, but not the one that the user probably expects."""

import operator
import re
from collections.abc import Iterator

from jgrpo.config.schema import KEYS, Config

ONE_UPDATE = "there is one update a step (see trainer.minibatches and trainer.epochs)"
_RATE = "optimizer.learning_rate"


def has_ratios_of_one(config: Config) -> bool:
    return config.trainer.is_on_policy and not config.atropos.url


def misleading_values(config: Config, trainer: str) -> Iterator[str]:
    """Yields a warning for each value that does less than its name suggests."""
    loss, twin = config.loss, config.loss.method.on_policy_twin
    has_dual_clip = loss.function.is_built_in and "dual_clip" in loss.function.options
    if has_dual_clip and has_ratios_of_one(config):
        yield f"dual_clip has no effect, because {ONE_UPDATE}"
    if twin and has_ratios_of_one(config):
        yield (
            f"loss.kind={loss.kind} has the gradient of {twin}, because with one update a step "
            "every ratio is 1; raise trainer.minibatches or trainer.epochs"
        )
    if loss.kl_coef and loss.kl_estimator == "k1":
        yield (
            "loss.kl_estimator=k1 does not hold the policy near the reference, because its "
            "expected gradient is 0; k2 and ratio_k1 have the KL's gradient"
        )
    if not config.optimizer.learning_rate and config.num_steps != 0:
        yield "optimizer.learning_rate is 0, so no step changes the weights"
    if trainer == "sft" and config.optimizer.learning_rate == KEYS[_RATE].default:
        yield f"{_RATE} has its default, which suits GRPO; supervised training needs 1e-5 or more"
    if config.best.patience and not config.eval.every:
        yield "best.patience cannot stop the run, because eval.every is 0"
    yield from _literal_escapes(config)


def _literal_escapes(config: Config) -> list[str]:
    """Returns a warning for each `\\n` or similar that a shell passed on as two characters.

    In a prompt, `\\n` before a lowercase letter is ignored: `\\neq` is more likely LaTeX.
    """
    texts = [("rollout.stop", text, r"\\[nrt]") for text in config.rollout.stop]
    texts += [
        (key, operator.attrgetter(key)(config), r"\\n(?![a-z])")
        for key in ("data.system_prompt", "jeton.prompt_template")
    ]
    return [
        f"{key} holds a backslash and a letter, and not the character that {match[0]} stands for; "
        f"in bash or zsh, write --config.{key}=$'{text if len(text) < 60 else '...'}'"
        for key, text, pattern in texts
        if (match := re.search(pattern, text))
    ]
