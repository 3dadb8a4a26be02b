"""A user's loss, advantage and optimizer: their rehearsal, and whole runs that use them."""

import functools
import json
import shutil
import textwrap

import jax
import numpy as np
import pytest
import safetensors.numpy

from jgrpo.config.flags import parse_flags
from jgrpo.system import InputError
from jgrpo.system.plugins import Plugin
from jgrpo.training.kinds import grpo
from jgrpo.training.setup.grpo import make_setup
from tests import runs, tiny

MINE = """
def centred(rewards, **_):
    return rewards - rewards.mean()

def zero(rewards, **_):
    return 0 * rewards

def plain(logprobs, advantages, **_):
    return -advantages * logprobs

def with_kl(logprobs, advantages, **more):
    kl = (logprobs - more["reference_logprobs"]) ** 2 / 2
    return kl - advantages * logprobs, {"kl": kl, "gap": abs(more["sampler_logprobs"] - logprobs)}

def with_entropy(logprobs, advantages, entropy, **_):
    return -advantages * logprobs - 0.5 * entropy
"""
SGD = "optimizer.kind=sgd", "optimizer.learning_rate=1", "optimizer.max_grad_norm=0", "data.eval="


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    (path := tmp_path_factory.mktemp("mine") / "mine.py").write_text(MINE)
    return path


@pytest.fixture
def moved(train, tiny_folder, tmp_path_factory):
    """Trains, and returns the change in all weights as one vector, and the metrics."""

    def weights(folder):
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        return np.concatenate([np.ravel(tensors[name]) for name in sorted(tensors)])

    def run(*settings, **options):
        folder = tmp_path_factory.mktemp("run")
        lines = train(folder, "num_steps=1", *settings, **options)
        return weights(folder / "export") - weights(tiny_folder), lines

    return run


@pytest.mark.parametrize("mesh", ["1x1x1", pytest.param("2x2x2", marks=pytest.mark.slow)])
def test_a_users_functions_give_the_built_in_gradient(moved, mine, mesh):
    # One step of SGD at a rate of 1 moves the weights by the gradient.
    expected, _ = moved(*SGD, "loss.advantages=centered")
    settings = f"loss.advantages={mine}:centred", f"loss.kind={mine}:plain"
    actual, _ = moved(*SGD, *settings, "trainer.pack_length=32", mesh=mesh)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"relative error {error:.1e}, largest difference {abs(actual - expected).max():.1e}")
    assert error < 1e-4


def test_zero_advantages_move_no_weight(moved, mine):
    change, (line,) = moved(f"loss.advantages={mine}:zero", "data.eval=")
    assert line["updates/applied"] == 1 and not change.any()


@pytest.mark.slow
def test_an_entropy_bonus_raises_the_entropy(moved, mine):
    def entropies(coef):
        settings = f"loss.advantages={mine}:zero", f"loss.entropy_coef={coef}", "data.eval="
        _, lines = moved(*settings, "num_steps=6", "optimizer.learning_rate=3e-3")
        return [line["entropy"] for line in lines]

    # With a coefficient of exactly 0, these responses would be left out, and so not be measured.
    bonus, none, penalty = map(entropies, (0.1, 1e-30, -0.1))
    print(bonus, none, penalty)
    assert bonus[0] == none[0] and bonus[-1] > none[-1] + 0.05 > penalty[-1] + 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "built_in"),
    [("with_entropy", "loss.entropy_coef=0.5"), ("with_kl", "loss.kl_coef=1 loss.kl_estimator=k2")],
)
def test_a_loss_can_use_the_entropy_and_the_reference(moved, mine, name, built_in):
    settings = *SGD, "optimizer.learning_rate=0.05", "num_steps=2"
    expected, theirs = moved(*settings, *built_in.split())
    actual, ours = moved(*settings, f"loss.kind={mine}:{name}")
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    if name == "with_kl":
        assert ours[1]["loss/kl"] == pytest.approx(theirs[1]["kl"], rel=1e-3)
        assert ours[1]["loss/kl"] > 1e-4 > ours[1]["loss/gap"]


@pytest.mark.slow
def test_the_tokens_of_highest_entropy_do_not_depend_on_the_packing(moved):
    settings = *SGD, "loss.top_entropy_fraction=0.3"
    whole, (line,) = moved(*settings, "trainer.pack_length=256")
    split, _ = moved(*settings, "trainer.pack_length=32", mesh="2x2x2")
    assert line["tokens/selected_fraction"] == pytest.approx(0.3, abs=0.04)
    np.testing.assert_allclose(split, whole, atol=1e-5)


@pytest.mark.slow
def test_a_resume_notices_edited_code_and_is_exact_without_an_edit(train, tmp_path, caplog):
    (path := tmp_path / "mine.py").write_text(MINE)
    settings = f"loss.advantages={path}:centred", f"loss.kind={path}:plain", "checkpoint.every=2"
    train(tmp_path / "whole", "num_steps=3", *settings)
    shutil.copytree(tmp_path / "whole", run := tmp_path / "run")
    shutil.rmtree(run / "checkpoints/3")
    train(run, "num_steps=3", *settings)
    assert runs.outcome(run) == runs.outcome(tmp_path / "whole") and "the code" not in caplog.text

    path.write_text(MINE.replace("-advantages", "-2 * advantages"))
    train(run, "num_steps=4", *settings)
    assert "the code of loss.kind has changed since the checkpoint" in caplog.text
    span = json.loads((run / "history.json").read_text())["spans"][-1]
    assert span["from_step"] == 4 and "code_sha256" in span["settings"]


def test_the_hash_of_a_python_function_follows_its_code_and_numbers_but_not_its_place():
    def sha256(source, **keywords):
        exec(source, names := {})
        function = functools.partial(names["f"], **keywords) if keywords else names["f"]
        return Plugin("key", function, {}).sha256

    source = "SCALE = 2\ndef f(x, a=1): return [SCALE * a + 3 for y in x if y in {'p', 'q'}]"
    assert sha256(source) == sha256(f"\n\n# A comment.\n{source}") != sha256(source, a=5)
    for old, new in [("2", "4"), ("a=1", "a=2"), ("+ 3", "+ 4"), ("+", "-")]:
        assert sha256(source.replace(old, new)) != sha256(source)
    source = "class F:\n  def __call__(self): pass\nf = F()\nf.weight = 1"
    assert sha256(source) != sha256(source.replace("1", "5"))


@pytest.fixture
def configure(flags, tmp_path):
    """Returns a config in which `key` names `f` of `source`, on a model that has no weights."""

    def parse(key, source, *more, options=""):
        header = "import jax, jax.numpy as jnp, numpy as np, optax\n"
        (tmp_path / "mine.py").write_text(header + textwrap.dedent(source))
        model = tiny.write_config(tmp_path / "model")
        settings = f"model.name={model}", f"{key}={tmp_path}/mine.py:f{options}", *more
        return parse_flags(flags(tmp_path / "run", *settings))

    return parse


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("loss.kind", "def f(logprobs):\n  return logprobs.mean()", "line 2: .*for each token"),
        ("loss.kind", "def f(logprobs):\n  return logprobs[:, :1]", r"line 2: .*not shape \(2, 1"),
        ("loss.kind", "def f(logprobs):\n  pass", "line 2: .*not None"),
        ("loss.kind", "def f(logprobs):\n  return np.exp(logprobs)", "line 3: TracerArray"),
        ("loss.kind", "def f(logprobs):\n  return logprobs, 1", "line 2: .*must be a dict"),
        ("loss.kind", "def f(logprobs, ratio): pass", "line 2: .*'ratio'.*old_logprobs, advant"),
        ("loss.kind", "def f(logprobs:", "mine.py.*SyntaxError"),
        ("loss.advantages", "def f(rewards):\n  x = 1\n  return 1 / 0", "line 4: ZeroDivision"),
        ("loss.advantages", "def f(scores):\n  return scores['seven']", "line 3: KeyError"),
        ("loss.advantages", "def f(rewards):\n  return rewards[1:]", r"line 2: .*shape \(8,\)"),
        ("loss.advantages", "def g(rewards): pass", "mine.py has no function 'f'"),
        ("optimizer.kind", "def f(rate):\n  return optax.sgd", "line 2: .*an Optax transformation"),
        ("optimizer.kind", "def f(rate):\n  return optax.lbfgs(rate)", "line 2: TypeError"),
        ("callbacks", "async def f(stop): stop()", "line 2: .*without async"),
        ("callbacks", "def f(trainer): pass", "line 2: .*'trainer'.*step, metrics, groups"),
    ],
)
def test_a_mistake_is_reported_before_any_weights_load(configure, tmp_path, key, source, message):
    with pytest.raises(InputError, match=f"^{key}: .*{message}"):
        grpo.train(*configure(key, source))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("loss.kind=cispo:dual_clip=3", "no option 'dual_clip'; it has none"),
        ("loss.kind=gspo:dual_clip=1", "dual_clip must be above 1"),
        ("loss.kind=dapo:clip_low=0.1", "no option 'clip_low'; it has dual_clip"),
        ("loss.kind=sapo:tau_negative=0", "must be above 0"),
        ("loss.advantages=pass_at_k", "end the value with :k=N"),
        ("loss.advantages=per_reward reward.format=gate", "would miss reward.format=gate"),
        ("optimizer.kind=sgd:momentum=1", "optimizer.kind: momentum must be at least 0 and below"),
    ],
)
def test_a_built_ins_options_are_checked(flags, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        make_setup(parse_flags(flags(tmp_path, *setting.split()))[0], jax.devices())


@pytest.mark.parametrize(
    ("key", "source", "more", "warning"),
    [
        (
            "loss.kind",
            "def f(logprobs, **_): return logprobs - logprobs.mean()",
            "",
            "'s loss will",
        ),
        ("loss.kind", "def f(entropy): return entropy, {'e': entropy.mean()}", "", "loss/e will"),
        ("loss.kind", "def f(entropy, sequence_sum): return sequence_sum(entropy)", "", ""),
        ("loss.kind", "def f(logprobs, **_): return logprobs", "loss.clip_low=0.1", "low has no"),
        ("loss.kind", "def f(**k): return k['entropy'] * k['clip_low']", "loss.clip_low=0.1", ""),
        ("loss.advantages", "def f(r, **_): return r", "loss.advantage_eps=0.1", "eps has no"),
        ("loss.advantages", "def f(r, eps): return r / eps", "loss.advantage_eps=0.1", ""),
        ("optimizer.kind", "def f(**_): return optax.sgd(0.1)", "", "learning_rate has no effect"),
        ("optimizer.kind", "def f(lr): return optax.adam(lr)", "", ""),
    ],
)
def test_the_rehearsal_warns_of_silent_errors(configure, caplog, key, source, more, warning):
    setup = make_setup(configure(key, source, *more.split())[0], jax.devices())
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in line for line in warnings] == [True] * bool(warning), warnings
    assert not setup.algorithm.needs_reference


def test_options_reach_a_users_function_and_a_misspelt_one_is_refused(configure):
    source = "def f(rewards, top=1, **_): return rewards * 0 + len(rewards[:top])"
    make_setup(configure("loss.advantages", source, options=":top=2")[0], jax.devices())
    with pytest.raises(InputError, match="no option 'tpo'; it has top"):
        make_setup(configure("loss.advantages", source, options=":tpo=2")[0], jax.devices())


def test_a_files_functions_share_its_globals_within_one_run(configure, tmp_path):
    source = "SEEN = []\ndef f(rewards): return rewards * len(SEEN)\ndef g(): SEEN.append(1)"
    config, _ = configure("loss.advantages", source, f"callbacks={tmp_path}/mine.py:g")
    for _ in range(2):
        algorithm = make_setup(config, jax.devices()).algorithm
        algorithm.callbacks[0]()
        assert algorithm.estimator.function(rewards=5) == 5
