import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jgrpo.batching.packing import Group, Sample
from jgrpo.config.sections.update import OptimizerConfig, TrainerConfig
from jgrpo.learner import update as update_module
from jgrpo.learner.gradient import PolicyModel
from jgrpo.learner.optimizer import Optimizer, apply_gradient, init_state, learning_rate
from jgrpo.models.layout import Layout
from jgrpo.ops.losses import Objective
from jgrpo.ops.sampling import Distribution
from tests import tiny

ADAMW = Optimizer.of(OptimizerConfig())


def groups(advantage=1.0):
    samples = [Sample([5, 6, 0], [-3.0] * 3, advantage), Sample([7, 0], [-3.0] * 2, -1.0)]
    return [Group([1, 4 + i], samples) for i in range(3)]


@pytest.fixture
def update(tiny_model):
    model, params = tiny_model

    def run(groups, kl_coef=0.0, reference=None, top_p=1.0, **settings):
        updater = update_module.Updater(
            PolicyModel(model, Distribution(top_p=top_p)),
            Objective(kl_coef=kl_coef),
            ADAMW,
            TrainerConfig(**settings),
            pack_length=32,
            reference=reference,
        )
        state = init_state(ADAMW, jax.tree.map(jnp.copy, params), Layout())
        return updater.update(state, groups, 1e-2, np.random.default_rng(0))

    return run


def test_one_on_policy_update_needs_no_extra_forward_pass(update, monkeypatch):
    monkeypatch.delattr(update_module, "score")
    state, metrics = update(groups())
    assert (state.moments.count, metrics["clip_fraction"], metrics["tokens/trained"]) == (1, 0, 15)


def test_minibatches_and_epochs_are_clipped_against_the_first_policy(update):
    state, metrics = update(groups(), minibatches=2, epochs=3)
    assert state.moments.count == metrics["updates/applied"] == 6
    assert metrics["clip_fraction"] > 0.3
    assert metrics["tokens/trained"] == 15
    assert update(groups()[:1], minibatches=2)[1]["updates/applied"] == 1


def test_the_kl_to_an_equal_reference_is_zero_under_top_p_too(update, tiny_model):
    params = tiny_model[1]
    assert update(groups(), 0.1, params, top_p=0.5)[1]["kl"] < 1e-9
    assert update(groups(), 0.1, tiny.perturbed(params, 0.1, seed=1), top_p=0.5)[1]["kl"] > 0.01


@pytest.mark.parametrize(("batch", "skipped"), [(groups(np.inf), 1), (groups(1e30), 1), ([], 0)])
def test_a_non_finite_or_empty_update_changes_nothing(update, tiny_model, caplog, batch, skipped):
    state, metrics = update(batch)
    tiny.assert_trees_close(state, init_state(ADAMW, tiny_model[1], Layout()), atol=0)
    assert (metrics["updates/applied"], metrics["updates/skipped"]) == (0, skipped)
    assert caplog.text.count("skipped an update") == skipped


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(schedule, rates):
    config = OptimizerConfig(learning_rate=1.0, warmup_steps=2, schedule=schedule)
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx(rates)


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.5])
def test_it_is_adamw_with_clipping(max_grad_norm):
    settings = {"b1": 0.8, "b2": 0.9, "eps": 0.1, "weight_decay": 0.3}
    params = {"matrix": jnp.ones((2, 2)), "scale": jnp.ones(2)}
    reference = optax.chain(
        optax.clip_by_global_norm(max_grad_norm) if max_grad_norm else optax.identity(),
        optax.adamw(0.1, **settings, mask={"matrix": True, "scale": False}),
    )
    state, theirs = (
        init_state(ADAMW, jax.tree.map(jnp.copy, params), Layout()),
        reference.init(params),
    )
    for seed in range(3):
        gradient = tiny.perturbed(params, 1.0, seed)
        config = OptimizerConfig(max_grad_norm=max_grad_norm, **settings)
        state = apply_gradient(Optimizer.of(config), Layout(), state, gradient, 0.1)
        updates, theirs = reference.update(gradient, theirs, params)
        params = optax.apply_updates(params, updates)
    tiny.assert_trees_close(state.params, params, atol=1e-6)
