import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jgrpo.config.sections.update import OptimizerConfig
from jgrpo.learner.optimizer import Optimizer, apply_gradient, init_state, state_shapes
from jgrpo.models.layout import Layout, device_bytes
from jgrpo.system import InputError
from tests import runs, tiny

# Its state holds a random key, a flag, a bfloat16 array for each weight, and a schedule's count.
MINE = """
import jax.numpy as jnp
import optax

def odd(lr, momentum=0.9):
    schedule = optax.warmup_cosine_decay_schedule(lr / 2, lr, 2, 10)
    inner = optax.sgd(schedule, momentum, accumulator_dtype=jnp.bfloat16)
    return optax.apply_if_finite(optax.chain(optax.add_noise(1e-4, 0.5, key=0), inner), 3)
"""


def stepped(config, params, rates, layout=None):
    optimizer, layout = Optimizer.of(config), layout or Layout()
    state = init_state(optimizer, jax.tree.map(jnp.copy, params), layout)
    for seed, rate in enumerate(rates):
        state = apply_gradient(optimizer, layout, state, gradient_of(params, seed), rate)
    return state


def gradient_of(params, seed):
    return tiny.perturbed(jax.tree.map(jnp.zeros_like, params), 1.0, seed)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("sgd", optax.sgd),
        ("sgd:momentum=0.5", lambda rate: optax.sgd(rate, 0.5)),
        ("adafactor", lambda rate: optax.adafactor(rate, multiply_by_parameter_scale=False)),
        ((optax.lion, {"weight_decay": 0}), lambda rate: optax.lion(rate, weight_decay=0)),
    ],
)
def test_it_is_optaxs_with_clipping_decay_and_the_schedule(kind, make):
    params, rates = {"matrix": jnp.ones((128, 130)), "scale": jnp.ones(2)}, [0.05, 0.1, 0.02]
    config = OptimizerConfig(kind=kind, learning_rate=0.1, weight_decay=0.3, max_grad_norm=50.0)
    state = stepped(config, params, rates)
    reference = optax.chain(optax.clip_by_global_norm(50), make(lambda i: jnp.array(rates)[i]))
    theirs = reference.init(params)
    for seed, rate in enumerate(rates):
        updates, theirs = reference.update(gradient_of(params, seed), theirs, params)
        updates["matrix"] -= rate * 0.3 * params["matrix"]
        params = optax.apply_updates(params, updates)
    tiny.assert_trees_close(state.params, params, atol=1e-6)
    assert state.moments.count == 3


def test_muon_orthogonalises_only_the_layers_matrices(tiny_model):
    params = tiny_model[1]
    state = stepped(OptimizerConfig(kind="muon"), params, [1.0])
    moved = jax.tree.map(np.subtract, state.params, params)
    for path, change in jax.tree.leaves_with_path(moved):
        if change.ndim == 2 and path[0].key != "embed_tokens":
            values = np.linalg.svd(change, compute_uv=False) / (0.2 * max(change.shape) ** 0.5)
            assert np.median(values) > 0.6 and values.max() < 1.3, path
        else:  # Adam's first step has one size for every element.
            assert np.median(abs(change)) == pytest.approx(abs(change).max(), rel=0.01), path


@pytest.mark.parametrize(
    ("kind", "copies"), [("sgd:momentum=0.9", 1), ("muon", 1), ("adafactor", 1), (optax.yogi, 2)]
)
def test_the_state_is_sharded_and_a_mesh_changes_nothing(tiny_folder, tiny_model, kind, copies):
    model, params = tiny.load(tiny_folder, "2x2x2")
    config = OptimizerConfig(kind=kind, learning_rate=0.01)
    state = stepped(config, params, [0.01] * 2, model.layout)
    assert device_bytes(state.moments) / device_bytes(params) == pytest.approx(copies, rel=0.15)
    shapes = state_shapes(Optimizer.of(config), params, model.layout)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a.sharding == b.sharding, state, shapes)))
    tiny.assert_trees_close(state, stepped(config, tiny_model[1], [0.01] * 2), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mesh", "rank"),
    [("sgd", "1x1x1", 0), ("muon", "2x2x2", 0), ("adafactor", "1x1x1", 4), ("odd", "2x2x2", 0)],
)
def test_a_resume_gives_the_same_bits(train, tmp_path, kind, mesh, rank):
    (tmp_path / "mine.py").write_text(MINE)
    kind = f"{tmp_path}/mine.py:odd" if kind == "odd" else kind
    settings = f"optimizer.kind={kind}", f"lora.rank={rank}", "data.eval=", "checkpoint.every=2"
    lines = train(tmp_path / "whole", "num_steps=4", *settings, mesh=mesh)
    assert all(line["updates/applied"] for line in lines)
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    shutil.rmtree(tmp_path / "cut/checkpoints/4")
    train(tmp_path / "cut", "num_steps=4", *settings, mesh=mesh)
    assert runs.outcome(tmp_path / "cut") == runs.outcome(tmp_path / "whole")


def test_another_optimizer_is_refused_and_the_checkpoints_stay(train, finished, tmp_path):
    shutil.copytree(finished, tmp_path / "run")
    before = sorted((tmp_path / "run/checkpoints").iterdir())
    with pytest.raises(InputError, match=r"optimizer.kind was 'adamw' and is now 'sgd'"):
        train(tmp_path / "run", "num_steps=21", "optimizer.kind=sgd")
    assert sorted((tmp_path / "run/checkpoints").iterdir()) == before


@pytest.mark.parametrize(
    ("kind", "may_change"), [(optax.adam, True), (optax.inject_hyperparams(optax.adam), False)]
)
def test_a_resume_may_change_the_rate_unless_the_state_holds_it(kind, may_change):
    optimizers = (Optimizer.of(OptimizerConfig(kind=kind, learning_rate=x)) for x in (0.1, 0.01))
    first, second = (optimizer.structure({"w": jnp.ones(2)}) for optimizer in optimizers)
    assert (first == second) == may_change
