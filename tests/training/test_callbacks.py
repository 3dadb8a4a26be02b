import shutil

import pytest

import jgrpo
from jgrpo.system import InputError
from tests import runs

CALLBACKS = """
def after_step(step, is_evaluation, log_metric, stop):
    log_metric("evaluated" if is_evaluation else "trained", step)
    if step == 3 and not is_evaluation:
        stop()

def after_evaluation(step, is_evaluation, stop):
    if step == 2 and is_evaluation:
        stop()

def broken(step):
    return 1 / (step - 2)

def returning(step):
    return step == 1
"""


@pytest.fixture
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("callbacks") / "mine.py").write_text(CALLBACKS)
    return path


def test_functions_from_python_see_each_step_and_evaluation(tiny_folder, files, tmp_path):
    calls, lengths = [], []

    def watch(step, metrics, groups, is_evaluation, log_metric, **_):
        calls.append((step, is_evaluation, len(groups)))
        rewards = [reward for group in groups for reward in group.rewards]
        name = "eval/reward" if is_evaluation else "reward/mean"
        assert metrics.pop(name) == pytest.approx(sum(rewards) / len(rewards))
        assert all(group.answer == "7" and group.prompt.endswith("=") for group in groups)
        for reward in rewards:
            log_metric("reward", reward)
        if not is_evaluation:
            lengths.extend(advantage for group in groups for advantage in group.advantages)

    config = {"num_steps": 2, "eval.every": 2, "rollout.prompts_per_step": 4, "mesh.data": 1}
    config |= {"mesh.fsdp": 1, "mesh.tensor": 1, "model.dtype": "float32"}
    config |= {"rollout.max_new_tokens": 8, "trainer.pack_length": 64}
    config |= {"loss.advantages": lambda lengths: lengths, "loss.kind": lambda logprobs: -logprobs}
    arguments = tiny_folder, files / "train.jsonl", f"{files}/rewards.py:sevens"
    options = {"held_out": files / "eval.jsonl", "callbacks": [watch], "config": config}
    run = jgrpo.fit(*arguments, workdir=tmp_path, **options)
    assert calls == [(0, True, 6), (1, False, 4), (2, False, 4), (2, True, 6)]
    traces = runs.outcome(tmp_path)[1]
    assert lengths == [len(trace["response_tokens"]) for trace in traces]
    last = run.metrics[2]  # It still has what the callback removed from its copy.
    assert last["callback/reward"] == pytest.approx(last["reward/mean"])
    assert last["eval/callback/reward"] == pytest.approx(last["eval/reward"])
    assert jgrpo.load(tmp_path, config={"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1})


@pytest.mark.parametrize(("name", "last"), [("after_step", 3), ("after_evaluation", 2)])
def test_a_stop_ends_the_run_and_lasts_until_the_run_is_changed(train, path, tmp_path, name, last):
    settings = "num_steps=5", "eval.every=2", f"callbacks={path}:{name}"
    lines = train(tmp_path, *settings)
    assert [line.get("stopped") for line in lines] == [None] * last + [1]
    assert "eval/accuracy" in lines[-1] and (tmp_path / f"checkpoints/{last}").exists()
    before = runs.outcome(tmp_path)
    path.write_text(f"{path.read_text()}# An edit that changes no callback.\n")
    train(tmp_path, *settings)
    assert runs.outcome(tmp_path) == before

    # As if killed between the checkpoint and its line of metrics.
    shutil.rmtree(tmp_path / "export")
    text = (tmp_path / "metrics.jsonl").read_text()
    (tmp_path / "metrics.jsonl").write_text("".join(text.splitlines(keepends=True)[:-1]))
    train(tmp_path, *settings)
    assert runs.outcome(tmp_path) == before
    path.write_text(CALLBACKS.replace(f"step == {last}", "step == 400"))
    assert train(tmp_path, *settings)[-1]["step"] == 5


@pytest.mark.parametrize(
    ("name", "message", "saved"),
    [("broken", "line 12: ZeroDivisionError", 2), ("returning", "call log_metric or stop", 1)],
)
def test_a_mistake_names_its_line_and_loses_no_step(train, path, tmp_path, name, message, saved):
    with pytest.raises(InputError, match=f"callbacks: .*{message}"):
        train(tmp_path, "num_steps=5", f"callbacks={path}:after_step", f"callbacks={path}:{name}")
    assert (tmp_path / f"checkpoints/{saved}").exists()
