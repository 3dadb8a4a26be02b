import functools
import shutil

import jax
import numpy as np
import optax
import pytest

import jgrpo
from jgrpo.system import InputError
from tests import runs, tiny


def padded(numbers):
    """The ids of these `runs.chat`s, and a mask of the assistant's tokens."""
    ids, mask = np.zeros((14, 32), int), np.zeros((14, 32), bool)
    for row, n in enumerate(numbers):
        tokens, is_trained = ["<s>"], [False]
        for message in runs.chat(n):
            reply = [*message["content"], "<end>"]
            tokens += [message["role"][0], ":", *reply]
            is_trained += [False] * 2 + [message["role"] == "assistant"] * len(reply)
        ids[row, : len(tokens)] = [*map(tiny.VOCABULARY.index, tokens)]
        mask[row, : len(tokens)] = is_trained
    return ids, mask


@functools.partial(jax.jit, static_argnums=1)
@functools.partial(jax.value_and_grad, has_aux=True)
def plain_loss(params, model, ids, mask):
    """The cross-entropy and the accuracy, without packs or chunks."""
    logits = jax.vmap(functools.partial(tiny.logits, model, params))(ids[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])
    return losses.mean(where=mask[:, 1:]), (logits.argmax(-1) == ids[:, 1:]).mean(where=mask[:, 1:])


@pytest.fixture(scope="module")
def settings(files):
    held_out = f"data.eval={files}/other_chats.jsonl + {files}/eval.jsonl:name=sums"
    return held_out, "num_epochs=5", "eval.every=6", "rollout.max_new_tokens=8"


@pytest.fixture(scope="module")
def tuned(fine_tune, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    fine_tune(folder, *settings, "checkpoint.every=5", "checkpoint.keep=9")
    return folder


@pytest.mark.parametrize("mesh", ["1x1x1", "2x2x2"])
def test_a_step_descends_the_replies_mean_loss(fine_tune, tiny_model, files, tmp_path, mesh):
    (model, params), close = tiny_model, pytest.approx
    more = "num_steps=1", "sft.batch_size=14", "optimizer.kind=sgd", "optimizer.max_grad_norm=0"
    more += f"data.eval={files}/other_chats.jsonl", "reward.verifier_weight=0"
    start, step = fine_tune(tmp_path, *more, "trainer.logit_chunk=24", mesh=mesh)
    (loss, _), gradient = plain_loss(params, model, *padded(range(14)))
    assert step["loss"] == close(float(loss), rel=1e-5) and step["packs"] > 1
    expected = jax.tree.map(lambda x, g: x - 1e-2 * g, params, gradient)
    tiny.assert_trees_close(tiny.load(tmp_path / "export")[1], expected, 1e-6)
    for line, weights in (start, params), (step, expected):
        found = line["eval/loss"], line["eval/token_accuracy"]
        wanted, _ = plain_loss(weights, model, *padded(range(14, 19)))
        assert found == close(tuple(map(float, wanted)), rel=1e-5)
    assert "eval/accuracy" not in step


def test_it_learns_and_each_held_out_set_has_its_own_metrics(tuned):
    first, *_, last = lines = runs.lines(tuned / "metrics.jsonl")
    assert [line["rows/trained"] for line in lines[1:]] == [4] * 17 + [2]
    assert last["eval/loss"] < first["eval/loss"] / 2
    for name in "token_accuracy", "source/sums/accuracy":
        assert last[f"eval/{name}"] > first[f"eval/{name}"] + 0.4
    assert last["eval/source/sums/truncated"] < first["eval/source/sums/truncated"]
    assert last["eval/source/other_chats/loss"] == last["eval/loss"]
    assert "eval/source/sums/loss" not in last


def cut_back(source, target, step):
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("export"))
    for folder in target.glob("checkpoints/[0-9]*"):
        if int(folder.name) > step:
            shutil.rmtree(folder)


def test_a_resume_is_exact(fine_tune, settings, tuned, tmp_path, caplog):
    cut_back(tuned, tmp_path, 5)
    fine_tune(tmp_path, *settings, "checkpoint.every=5", "checkpoint.keep=9")
    assert "resuming after step 5" in caplog.text
    assert runs.outcome(tmp_path) == runs.outcome(tuned)


@pytest.mark.slow
def test_an_adapter_learns_on_a_mesh_and_resumes(fine_tune, settings, tmp_path):
    more = *settings, "lora.rank=4", "export.format=adapter", "checkpoint.every=10"
    first, *_, last = fine_tune(tmp_path / "whole", *more, mesh="1x2x2")
    assert last["eval/loss"] < first["eval/loss"] - 0.5
    cut_back(tmp_path / "whole", tmp_path / "cut", 10)
    fine_tune(tmp_path / "cut", *more, mesh="1x2x2")
    assert runs.outcome(tmp_path / "cut") == runs.outcome(tmp_path / "whole")


def test_grpo_branches_from_it_and_its_traces_are_data(train, fine_tune, tuned, tmp_path, caplog):
    with pytest.raises(InputError, match="holds a different run"):
        train(shutil.copytree(tuned, tmp_path / "copy"), "num_steps=30")
    start, *_ = train(tmp_path / "grpo", f"branch.workdir={tuned}", "num_steps=3")
    assert start["eval/accuracy"] == runs.outcome(tuned)[0][-1]["eval/source/sums/accuracy"]
    right = {t["prompt"] for t in runs.outcome(tmp_path / "grpo")[1] if t["response"] == "7"}
    lines = fine_tune(tmp_path / "again", data=f"traces:{tmp_path}/grpo")
    assert sum(line["rows/trained"] for line in lines) == len(right) > 4
    assert "  + '7<end>'" in caplog.text


def test_keys_of_grpo_are_reported_and_do_nothing(fine_tune, files, tmp_path, caplog):
    idle = "trainer.epochs=3", "loss.kl_coef=1", "rollout.engine=vllm", "eval.temperature=1"
    fine_tune(tmp_path, *idle, f"data.eval={files}/other_chats.jsonl", "reward.verifier_weight=0")
    for setting in idle:
        assert f"{setting.partition('=')[0]} has no effect" in caplog.text
    assert runs.lines(tmp_path / "metrics.jsonl")[-1]["updates/applied"] == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trainer.pack_length=16", "cannot hold the longest conversation"),
        ("data.overlong=truncate_right", "a wrong end"),
        ("data.eval={}/eval.jsonl", "line 1 has no reply, and no reward"),
    ],
)
def test_mistakes(fine_tune, files, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        fine_tune(tmp_path, setting.format(files), "reward.verifier_weight=0")


def test_from_python(tiny_folder, tmp_path):
    config = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1, "model.dtype": "float32"}
    config |= {"optimizer.learning_rate": 1e-2, "trainer.pack_length": 64, "num_steps": 15}
    rows = [{"prompt": "1+1=", "completion": "22"}]
    run = jgrpo.fit(tiny_folder, rows, workdir=tmp_path, config=config, supervised=True)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] / 4
