"""Training in float16: the loss scale, its overflows, and its place in checkpoints."""

import functools
import shutil

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import jgrpo
from jgrpo.batching.packing import Group, Sample, pack
from jgrpo.config.flags import parse_flags
from jgrpo.config.sections.update import OptimizerConfig
from jgrpo.learner import loss_scale
from jgrpo.learner.descent import Descent
from jgrpo.learner.gradient import PolicyModel, accumulator
from jgrpo.learner.loss_scale import LossScale
from jgrpo.learner.optimizer import Optimizer, init_state
from jgrpo.models.chips import CHIPS
from jgrpo.ops.losses import Objective, Totals
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError, RunError, runtime
from jgrpo.training.setup.grpo import make_setup
from tests import tiny
from tests.runs import outcome


def packs_with(advantage):
    samples = [Sample([5, 6, 7], [0.0] * 3, advantage), Sample([8, 9], [0.0] * 2, -advantage)]
    return pack([Group([1, 4, 4], samples)], length=16, rows=1)[0]


@pytest.fixture
def step(tiny_model):
    def go(dtype, advantage, scale=None):
        """Returns Adam's first moment, which is a tenth of the gradient, and the rest of a step."""
        model = tiny_model[0].clone(dtype=dtype, attention_dtype=dtype)
        optimizer = Optimizer.of(OptimizerConfig(max_grad_norm=0))
        accumulate = accumulator(PolicyModel(model, Distribution()), Objective())
        descent = Descent(model, optimizer, accumulate, {})
        descent.scale = LossScale(scale) if scale else descent.scale
        state = init_state(optimizer, jax.tree.map(jax.numpy.copy, tiny_model[1]), model.layout)
        batch = packs_with(advantage), None, None, Totals(5.0, 2.0)
        state, metrics, is_applied = descent.step(state, [batch], 1e-3)
        descent.check(state)
        return state.moments.mu, metrics, is_applied, descent.scale

    return go


def error(ours, exact):
    return optax.tree.norm(optax.tree.sub(ours, exact)) / optax.tree.norm(exact)


def test_the_scale_keeps_a_small_gradient(step):
    exact, metrics, _, scale = step("float32", 1e-7)
    assert (scale, "loss_scale" in metrics) == (None, False)
    assert error(step("float16", 1e-7)[0], exact) < 0.01
    assert error(step("float16", 1e-7, scale=1.0)[0], exact) > 0.5


def test_an_overflow_lowers_the_scale_and_the_batch_is_still_trained_on(step, caplog):
    gradient, metrics, is_applied, scale = step("float16", 100.0)
    assert is_applied
    assert error(gradient, step("float32", 100.0)[0]) < 0.01
    assert metrics["updates/overflows"] == caplog.text.count("overflowed float16") > 0
    assert scale == (metrics["loss_scale"], 1) == (2**14 / 4 ** metrics["updates/overflows"], 1)


@pytest.mark.parametrize("advantage", [1e9, np.nan])
def test_what_no_scale_mends_is_skipped_aloud_and_leaves_the_scale(step, caplog, advantage):
    assert step("float16", advantage)[2:] == (False, LossScale())
    assert "skipped an update" in caplog.text


def test_the_scale_grows_back_up_to_a_limit():
    def after(updates, scale):
        return functools.reduce(lambda scale, _: scale.after_update(), range(updates), scale)

    assert (after(99, LossScale(8)), after(100, LossScale(8))) == ((8, 99), (16, 0))
    assert after(5000, LossScale()).value == 2**24


@pytest.mark.slow
def test_a_resume_and_a_branch_keep_the_scale(train, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_PATIENCE", 2)
    monkeypatch.setattr(LossScale.__new__, "__defaults__", (2.0**24, 0))
    settings = "model.dtype=float16", "data.eval="
    lines = train(tmp_path / "whole", *settings, "num_steps=6")
    assert lines[0]["updates/overflows"] > 0
    assert len({line["loss_scale"] for line in lines}) > 1
    assert all(line["updates/applied"] for line in lines)
    train(tmp_path / "resumed", *settings, "num_steps=3")
    branch = f"branch.workdir={tmp_path}/resumed", "branch.optimizer", "branch.data"
    branched = train(tmp_path / "branch", *settings, *branch, "num_steps=6")
    train(tmp_path / "resumed", *settings, "num_steps=6")
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    scales = [[line["loss_scale"] for line in run[-3:]] for run in (branched, lines)]
    assert scales[0] == scales[1]


@pytest.mark.slow
def test_a_model_that_overflows_is_told_what_to_set(train, tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    tensors["model.layers.0.post_attention_layernorm.weight"] *= 1e3
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    settings = f"model.name={model}", "data.eval=", "num_steps=1"
    with pytest.raises(RunError, match=r"overflow in float16, so set model\.dtype=float32"):
        train(tmp_path / "run", *settings, "model.dtype=float16")
    assert train(tmp_path / "run", *settings)[-1]["updates/applied"]


@pytest.mark.parametrize(("family", "warns"), [("qwen2", True), ("llama", False)])
def test_families_that_are_known_to_overflow(flags, tmp_path, caplog, family, warns):
    folder = tiny.write_chatml_config(tmp_path / "model", model_type=family)
    config, _ = parse_flags(flags(tmp_path, f"model.name={folder}", "model.dtype=auto"))
    make_setup(config, [CHIPS["l4"]])
    assert "overflow" not in caplog.text
    make_setup(config, [CHIPS["t4"]])
    assert ("some of those overflow in float16" in caplog.text) == warns


def test_a_tpu_refuses_it():
    with pytest.raises(InputError, match=r"set model\.dtype to bfloat16"):
        runtime.compute_dtype("float16", CHIPS["v6e"])


def test_a_policy_that_did_not_ask_for_it_scores_in_float32(tiny_folder, monkeypatch):
    def logprobs(dtype):
        config = {"model.dtype": dtype, "mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}
        return jgrpo.load(tiny_folder, config=config).logprobs(packs_with(1.0)).tolist()

    narrow, exact = logprobs("float16"), logprobs("float32")
    monkeypatch.setattr(runtime, "compute_dtype", lambda *_: np.dtype("float16"))
    assert logprobs("auto") == exact != narrow
