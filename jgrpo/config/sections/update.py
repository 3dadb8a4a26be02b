"""The keys for the loss, the optimizer, and how a batch is split for the update."""

from dataclasses import dataclass
from typing import Literal

from jgrpo.algorithms.methods import (
    ADVANTAGES,
    DEFAULT_METHOD,
    METHODS,
    OPTIMIZERS,
    Denominator,
    Method,
)
from jgrpo.config.functions import Function, parse_function
from jgrpo.config.keys import key


def _listed(summaries: dict[str, str]) -> str:
    return " ".join(f"{name}: {summary}." for name, summary in summaries.items())


@dataclass(frozen=True)
class LossConfig:
    kind: object = key(
        DEFAULT_METHOD,
        "The method, which supplies the next four keys where they are unset; or file.py:name of "
        "f(logprobs, old_logprobs, advantages, **more), which returns each token's loss. Options "
        "follow a colon, as in dapo:dual_clip=3 or sapo:tau_positive=1,tau_negative=1.05. "
        + _listed({name: method.summary for name, method in METHODS.items()}),
        choices=METHODS,
    )
    clip_low: float | None = key(None, "Clip the ratio at 1 - clip_low.", at_least=0, at_most=1)
    clip_high: float | None = key(None, "Clip the ratio at 1 + clip_high.", at_least=0)
    denominator: Denominator | None = key(
        None,
        "How token losses are averaged: over all tokens; within each response and then over "
        "responses; or over the constant responses x rollout.max_new_tokens.",
    )
    advantages: object | None = key(
        None,
        "How rewards become advantages; or file.py:name of f(rewards, **more), which returns one "
        "group's. " + _listed(ADVANTAGES),
        choices=ADVANTAGES,
    )
    advantage_eps: float = key(
        1e-8,
        "Added to the rewards' standard deviation. TRL's 1e-4 damps tiny differences.",
        above=0,
    )
    kl_coef: float = key(
        0.0, "Weight of the KL term to the initial model, which 0 does not load.", at_least=0
    )
    kl_estimator: Literal["k1", "k2", "k3", "ratio_k1"] = key(
        "k3", "With d = log(policy / reference): d; d^2 / 2; exp(-d) - 1 + d; ratio x d."
    )
    importance_cap: float | None = key(
        None,
        "Weight the loss by the trainer's probability over the sampler's, up to this cap; 0 turns "
        "this off. If unset, 2 with stream.async_steps, vLLM or another importance_mode, else 0.",
        at_least=0,
    )
    importance_mode: Literal[
        "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"
    ] = key(
        "token_truncate",
        "Whether that weight is each token's or the whole response's, and whether one above the "
        "cap is cut to the cap or masked to 0.",
    )
    off_policy_threshold: float | None = key(
        None,
        "Mask a response with a negative advantage if its mean log(sampler's probability / "
        "policy's) exceeds this.",
        at_least=0,
    )
    entropy_coef: float = key(0.0, "Weight of a bonus for the mean entropy; below 0, a penalty.")
    top_entropy_fraction: float = key(
        1.0,
        "Train only on this share of a mini-batch's tokens, those of highest entropy.",
        above=0,
        at_most=1,
    )

    @property
    def function(self) -> Function:
        return parse_function(self.kind, "loss.kind", built_in=METHODS)

    @property
    def method(self) -> Method:
        """The entry of `METHODS` for `kind`, overridden by the keys that the user has set."""
        name = self.function.name if self.function.is_built_in else DEFAULT_METHOD
        given = {k: v for k, v in vars(self).items() if k in Method._fields and v is not None}
        return METHODS[name]._replace(**given)

    @property
    def estimator(self) -> Function:
        return parse_function(self.method.advantages, "loss.advantages", built_in=ADVANTAGES)


@dataclass(frozen=True)
class OptimizerConfig:
    kind: object = key(
        "adamw",
        "The optimizer; or file.py:name of f(learning_rate), which returns an Optax "
        "transformation. " + _listed(OPTIMIZERS),
        choices=OPTIMIZERS,
    )
    learning_rate: float = key(1e-6, "The peak learning rate.", at_least=0)
    schedule: Literal["constant", "linear", "cosine"] = key(
        "constant", "After the warm-up, the rate stays constant or decays to 0 at the run's end."
    )
    warmup_steps: int = key(0, "Steps over which the rate rises to its peak.", at_least=0)
    weight_decay: float = key(0.0, "Decoupled decay of the weight matrices.", at_least=0)
    b1: float = key(0.9, "Decay of Adam's first moment.", at_least=0, below=1)
    b2: float = key(0.999, "Decay of Adam's second moment.", at_least=0, below=1)
    eps: float = key(1e-8, "Added to the root of Adam's second moment.", above=0)
    max_grad_norm: float = key(1.0, "Clip the gradient to this norm; 0 disables it.", at_least=0)

    @property
    def function(self) -> Function:
        return parse_function(self.kind, "optimizer.kind", built_in=OPTIMIZERS)


@dataclass(frozen=True)
class TrainerConfig:
    minibatches: int = key(1, "Split a step's groups into this many updates.", at_least=1)
    epochs: int = key(1, "Passes over a step's mini-batches.", at_least=1)
    pack_length: int | None = key(
        None,
        "Tokens in a pack, a row of sequences that share their starts. If unset, it is chosen from "
        "the prompts and the longest response.",
        at_least=2,
        at_most=2**19,
    )
    microbatch_size: int | None = key(
        None,
        "Packs on a device at once. Gradients accumulate over micro-batches. If this or one of the "
        "next three keys is unset, it gets the fastest value that fits, which a resume keeps.",
        at_least=1,
        at_most=2**12,
    )
    logit_chunk: int | None = key(
        None, "Tokens of a pack whose logits are held at once.", at_least=1
    )
    remat: bool | None = key(
        None, "Save memory by computing each layer again in the backward pass."
    )
    lanes: int | None = key(
        None,
        "Micro-batches that a CPU works on at once, each in a thread with a gradient of its own. "
        "Above 1, it needs a mesh of one CPU device.",
        at_least=1,
        at_most=64,
    )

    @property
    def is_on_policy(self) -> bool:
        """Whether a step has one update, so that the trained policy is also the old policy."""
        return self.minibatches * self.epochs == 1

    def microbatch_rows(self, replicas: int) -> int:
        """Returns the number of packs in a micro-batch, over all data-parallel replicas."""
        return (self.microbatch_size or 1) * replicas
