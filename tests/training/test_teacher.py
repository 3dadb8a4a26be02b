import functools
import json

import jax
import numpy as np
import pytest

from jgrpo import plan
from jgrpo.system import InputError
from tests import runs, tiny

ALONE = "reward.function=", "reward.verifier_weight=0"
TEMPERATURE = 0.8


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Deeper and wider than the student, and with unused rows in its embedding."""
    fields = {"num_hidden_layers": 3, "hidden_size": 64, "vocab_size": len(tiny.VOCABULARY) + 3}
    return tiny.write_model(tmp_path_factory.mktemp("teacher"), **fields)


def padded(pairs):
    """The ids of prompts with their responses, and a mask of the places that predict a response."""
    ids, mask = np.zeros((len(pairs), 32), int), np.zeros((len(pairs), 31), bool)
    for row, (prompt, response) in enumerate(pairs):
        ids[row, : len(prompt) + len(response)] = *prompt, *response
        mask[row, len(prompt) - 1 :][: len(response)] = True
    return ids, mask


@functools.partial(jax.jit, static_argnums=0)
def logprobs_of(model, params, ids):
    logits = jax.vmap(functools.partial(tiny.logits, model, params))(ids[:, :-1])
    return jax.nn.log_softmax(logits / TEMPERATURE)


@pytest.mark.parametrize(("reward_weight", "mesh"), [(0, "1x1x1"), (0.5, "2x2x2")])
def test_the_advantage_is_the_rewards_less_the_reverse_kl(
    train, tiny_model, teacher, tmp_path, reward_weight, mesh
):
    settings = f"teacher.name={teacher}", f"teacher.reward_weight={reward_weight}"
    settings += "teacher.weight=2", f"rollout.temperature={TEMPERATURE}", "optimizer.kind=sgd"
    settings += "num_steps=1", "optimizer.max_grad_norm=0", "data.eval=", "rollout.group_size=2"
    (line,) = train(tmp_path, *settings, mesh=mesh)
    (model, params), other, traces = tiny_model, tiny.load(teacher), runs.outcome(tmp_path)[1]
    assert {trace["outcome"] for trace in traces} == {"trained"}
    assert {bool(trace["advantage"]) for trace in traces} == {True, False}

    ids, mask = padded([(trace["prompt_tokens"], trace["response_tokens"]) for trace in traces])
    rewarded = reward_weight * np.array([[trace["advantage"]] for trace in traces])

    def loss(params):
        own, theirs = (
            jax.numpy.take_along_axis(logprobs_of(*m, ids), ids[:, 1:, None], -1)[..., 0]
            for m in ((model, params), other)
        )
        gap = jax.lax.stop_gradient(own) - theirs
        return -((rewarded - 2 * gap) * own).mean(where=mask), gap.mean(where=mask)

    gradient, kl = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert line["teacher/kl"] == pytest.approx(float(kl), rel=1e-4)
    expected = jax.tree.map(lambda x, g: x - 1e-2 * g, params, gradient)
    tiny.assert_trees_close(tiny.load(tmp_path / "export")[1], expected, 1e-6)


@pytest.mark.parametrize("mesh", ["1x1x1", pytest.param("2x2x2", marks=pytest.mark.slow)])
def test_the_held_out_kl_is_over_the_whole_vocabulary(train, tiny_model, teacher, tmp_path, mesh):
    path, pairs = tmp_path / "responses.json", []
    (tmp_path / "mine.py").write_text(
        "import json, pathlib\n"
        "def keep(groups):\n"
        f"    pathlib.Path({str(path)!r}).write_text(json.dumps([g[::5] for g in groups]))"
    )
    settings = f"teacher.name={teacher}", f"rollout.temperature={TEMPERATURE}", "num_steps=0"
    settings += f"callbacks={tmp_path}/mine.py:keep", "eval.max_new_tokens=12"
    (line,) = train(tmp_path / "run", *settings, "trainer.pack_length=24", mesh=mesh)
    for question, (response,) in json.loads(path.read_text()):
        prompt = [*map(tiny.VOCABULARY.index, ["<s>", *f"u:{question}", "<end>", *"a:"])]
        pairs.append((prompt, response))
    ids, mask = padded(pairs)
    p, q = (logprobs_of(*m, ids) for m in (tiny_model, tiny.load(teacher)))
    kls = (np.exp(p) * (p - q[..., :-3])).sum(-1)[mask]
    assert line["eval/teacher_kl"] == pytest.approx(float(kls.mean()), rel=1e-4)
    assert line["eval/source/eval/teacher_kl"] == line["eval/teacher_kl"]


def test_a_student_without_rewards_nears_its_teacher_and_resumes(train, teacher, tmp_path, caplog):
    settings = *ALONE, f"teacher.name={teacher}", "eval.every=8", "eval.temperature=1"
    first, *_, last = train(tmp_path / "whole", *settings, "num_steps=16")
    assert last["eval/teacher_kl"] < first["eval/teacher_kl"] * 0.7
    assert last["reward/mean"] is None and "eval/accuracy" not in last
    assert "reward variance" not in caplog.text and "accuracy" not in caplog.text
    train(tmp_path / "parts", *settings, "num_steps=8")
    train(tmp_path / "parts", *settings, "num_steps=16")
    assert runs.outcome(tmp_path / "parts") == runs.outcome(tmp_path / "whole")


def test_a_model_learns_nothing_from_itself(train, tiny_folder, tmp_path):
    lines = train(tmp_path, *ALONE, f"teacher.name={tiny_folder}", "num_steps=1", "rollout.top_k=3")
    assert abs(lines[0]["eval/teacher_kl"]) < 1e-6 and lines[1]["grad_norm"] < 1e-4


def test_another_tokenizer_is_refused_before_any_weights_load(train, tmp_path):
    other = tiny.write_chatml_config(tmp_path / "teacher")
    with pytest.raises(InputError, match=r"tokenizer is not the student's: .* Id 0 is '<\|endof"):
        train(tmp_path / "run", f"teacher.name={other}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("fields", "setting", "message"),
    [
        ({"max_position_embeddings": 16}, "seed=0", "the teacher's context is 16"),
        ({"num_key_value_heads": 1}, "mesh.tensor=2", "the teacher does not fit the mesh"),
        ({"model_type": "gpt2"}, "seed=0", "teacher.name: "),
        ({}, "stream.active_sampling", "no group is filtered"),
    ],
)
def test_mistakes(train, tmp_path, fields, setting, message):
    folder = tiny.write_config(tmp_path / "teacher", **fields)
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", f"teacher.name={folder}", setting)


@pytest.mark.slow
def test_the_plan_counts_the_teacher(flags, teacher, tmp_path, capsys):
    plan.main(flags(tmp_path, f"teacher.name={teacher}"))
    assert "teacher program" in capsys.readouterr().out
