"""Held-out metrics that are computed from logits: loss, token accuracy and the KL to a teacher."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgrpo.batching.feed import PackFeed
from jgrpo.batching.packing import Group, Packer, Packs
from jgrpo.learner.gradient import PolicyModel, predicting_states
from jgrpo.learner.teacher import Teacher
from jgrpo.models.decoder import Params, output_head
from jgrpo.ops.matmul import linear
from jgrpo.system import hosts

Sources = Mapping[str, Sequence[Group]]  # Each held-out source's sequences, by its name.
Sums = dict[str, Float[Array, ""]]
PerToken = dict[str, Float[Array, "B C"]]
Logprobs = Float[Array, "B C V"]


class HeldOut:
    """Averages over the trained tokens of held-out sequences, for each source and for all."""

    def __init__(self, policy: PolicyModel, pack_length: int, rows: int) -> None:
        self._policy = policy
        self._feed = PackFeed(policy.model.layout, Packer.plain(length=pack_length, rows=rows))

    def likelihood(self, params: Params, sources: Sources) -> dict[str, float]:
        return self._means(sources, lambda p: _sums(_likelihood, (self._policy,), [params], [p]))

    def teacher_kl(self, params: Params, teacher: Teacher, sources: Sources) -> dict[str, float]:
        policies, weights = (self._policy, teacher.policy), [params, teacher.params]
        return self._means(
            sources, lambda p: _sums(_reverse_kl, policies, weights, [p, teacher.readable(p)])
        )

    def _means(self, sources: Sources, measure: Callable[[Packs], Sums]) -> dict[str, float]:
        totals: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
        for name, groups in sources.items():
            for packs in self._feed.microbatches(groups):
                hosts.check()
                sums = {key: float(x) for key, x in jax.device_get(measure(packs)).items()}
                for prefix in "eval", f"eval/source/{name}":
                    totals[prefix].update(sums)
        return {
            f"{prefix}/{key}": total / own["tokens"]
            for prefix, own in totals.items()
            for key, total in own.items()
            if key != "tokens"
        }


def _likelihood(targets: Int[Array, "B C"], logprobs: Logprobs) -> PerToken:
    chosen = jnp.take_along_axis(logprobs, targets[..., None], axis=-1)[..., 0]
    return {"loss": -chosen, "token_accuracy": logprobs.argmax(axis=-1) == targets}


def _reverse_kl(_: Int[Array, "B C"], student: Logprobs, teacher: Logprobs) -> PerToken:
    """Summed over the vocabulary, and so also right for responses that were chosen greedily."""
    shared = min(student.shape[-1], teacher.shape[-1])  # Embeddings are padded to different sizes.
    student, teacher = student[..., :shared], teacher[..., :shared]
    return {"teacher_kl": (jnp.exp(student) * (student - teacher)).sum(axis=-1)}


@functools.partial(jax.jit, static_argnames=("measure", "policies"))
def _sums(
    measure: Callable[..., PerToken],
    policies: tuple[PolicyModel, ...],
    weights: list[Params],
    inputs: list[Packs],
) -> Sums:
    """Sums `measure(targets, each policy's logprobs)`, for one chunk of predictions at a time."""
    layout, packs = policies[0].model.layout, inputs[0]
    rows, length = packs.targets.shape
    size = min(policies[0].logit_chunk, length)

    def chunked(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return layout.place(x, "rows").reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    heads = [output_head(p.model, params) for p, params in zip(policies, weights, strict=True)]

    def chunk_sums(targets: Array, is_used: Array, states: list[Array]) -> Sums:
        values = measure(targets, *map(_logprobs, policies, states, heads)) | {"tokens": is_used}
        return {name: jnp.where(is_used, x, 0.0).sum() for name, x in values.items()}

    def unless_empty(chunk: tuple) -> Sums:
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk_sums, *chunk))
        return jax.lax.cond(chunk[1].any(), lambda: chunk_sums(*chunk), lambda: nothing)

    states = [hidden for hidden, _ in map(predicting_states, policies, weights, inputs)]
    chunks = jax.tree.map(chunked, (packs.targets, packs.sequences >= 0, states))
    return layout.place(jax.tree.map(jnp.sum, jax.lax.map(unless_empty, chunks)))


def _logprobs(
    policy: PolicyModel, hidden: Float[Array, "B C hidden"], head: Float[Array, "V hidden"]
) -> Logprobs:
    logits = linear(hidden, head, policy.model.dtype) / policy.distribution.temperature
    if sharding := policy.logit_sharding:
        logits = jax.lax.with_sharding_constraint(logits, sharding)
    return jax.nn.log_softmax(logits)
