"""The jeton loss on packs, against a reference that runs each example alone with a dense mask."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jgrpo.config.sections.data import JetonConfig
from jgrpo.config.sections.update import OptimizerConfig
from jgrpo.jeton import attention_mask
from jgrpo.jeton.encoding import Example
from jgrpo.jeton.learner import Learner
from jgrpo.jeton.loss import Distillation
from jgrpo.jeton.packing import Packer
from jgrpo.jeton.stream import Batch
from jgrpo.learner.optimizer import Optimizer, init_state
from jgrpo.models import decoder
from tests import tiny

SIZE = 16


def example(rng):
    start, span, answer, teacher = rng.integers([1, 3, 1, 4], [5, 6, 6, SIZE])
    tokens, end = rng.integers(4, 20, start + span + answer).tolist(), start + span - 1
    labels, pair = [-100] * end + tokens[end:], (end - 1, teacher - rng.integers(2, 5))
    return Example(rng.integers(4, 20, teacher).tolist(), tokens, labels, [pair], 1, start, end)


def states(model, params, tokens, mask):
    """Returns the first layer's output, and the last layer's output after the final norm."""

    def attend(queries, memory, *_):
        scores = jnp.einsum("bkrqd,bktd->bkrqt", queries, memory.keys) / queries.shape[-1] ** 0.5
        return jnp.einsum("bkrqt,bktd->bkrqd", jax.nn.softmax(scores + mask), memory.values), None

    inputs = tokens[None], jnp.arange(SIZE)[None], attend, [None, None]
    (hidden, *_), sown = model.apply({"params": params}, *inputs, mutable="intermediates")
    return jnp.concatenate([sown["intermediates"]["layers"][0], hidden])


DISTANCES = {
    "smooth_l1": lambda d, *_: jnp.where(abs(d) < 1, d**2 / 2, abs(d) - 0.5).mean(),
    "mse": lambda d, *_: (d**2).mean(),
    "cosine": lambda _, a, b: (
        1 - ((a * b).sum(-1) / jnp.sqrt((a * a).sum(-1) * (b * b).sum(-1))).mean()
    ),
}


@pytest.mark.parametrize(
    ("mode", "layers", "distance", "normalize", "mesh", "packer"),
    [
        ("span_only", (0, 1), "smooth_l1", True, "1x1x1", Packer(40, 1, 3)),
        ("span_and_answer", (0,), "mse", False, "1x1x1", Packer(16, 2, 8)),
        pytest.param(
            "span_and_answer",
            (1,),
            "cosine",
            True,
            "2x2x2",
            Packer(32, 4, 2),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_loss_and_gradient(
    tiny_folder, tiny_model, mode, layers, distance, normalize, mesh, packer
):
    rng, (plain, params) = np.random.default_rng(0), tiny_model
    examples = [example(rng) for _ in range(7)]
    labelled = sum(label >= 0 for own in examples for label in own.labels)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def share(params, teacher, student, labels, pair, start, end):
        causal = jnp.where(jnp.tri(SIZE), 0, -1e30)
        target = jax.lax.stop_gradient(states(plain, params, teacher, causal))[layers, pair[1]]
        own = states(plain, params, student, attention_mask([SIZE], [start], [end], SIZE, mode))
        table = jax.nn.log_softmax(own[-1, :-1] @ decoder.output_head(plain, params).T)
        picked = jnp.where(labels[1:] >= 0, table[jnp.arange(SIZE - 1), labels[1:]], 0)
        jeton, scale = own[layers, pair[0]], target.std(-1, keepdims=True) if normalize else 1
        alignment = DISTANCES[distance]((jeton - target) / scale, jeton, target) / len(examples)
        return -picked.sum() / labelled + 0.7 * alignment, alignment

    def padded(row, value):
        return np.pad(row, (0, SIZE - len(row)), constant_values=value)

    shares = [
        share(params, padded(teacher, 0), padded(student, 0), padded(labels, -100), pair, *span)
        for teacher, student, labels, (pair,), _, *span in examples
    ]
    (loss, alignment), gradient = jax.tree.map(lambda *parts: sum(parts), *shares)

    model, params = tiny.load(tiny_folder, mesh)
    config = JetonConfig(mode=mode, alignment_weight=0.7, distance=distance, normalize=normalize)
    settings = Distillation(model.clone(remat=normalize), 8, layers, config)
    optimizer = Optimizer.of(OptimizerConfig(b1=0.0, max_grad_norm=0.0))
    learner = Learner(settings, optimizer, packer, {})
    batch = Batch(examples, collections.Counter())
    state, metrics = learner.learn(init_state(optimizer, params, model.layout), batch, 1, 0.0)
    assert [metrics[name] for name in ("loss", "loss/alignment", "grad_norm")] == pytest.approx(
        [float(x) for x in (loss, alignment, optax.tree.norm(gradient))], rel=1e-5
    )
    tiny.assert_trees_close(state.moments.mu, gradient, atol=2e-5)
