import json
import math
import shutil

import pytest

import jgrpo
from jgrpo import export
from jgrpo.config.sections.outputs import BestConfig
from jgrpo.system import InputError, interrupts
from jgrpo.workdir.ranking import Ranking
from jgrpo.workdir.resume import evaluates_alike
from tests import runs, tiny

CALLBACK = """
import os, signal
from jgrpo.system import interrupts

def score(step, is_evaluation, log_metric):
    if is_evaluation and os.environ.get("STOP_AT") == str(step):
        raise interrupts.Stopped(signal.SIGTERM)
    if is_evaluation:
        log_metric("score", [1, 2, 9, 3, 8, 4, 5, 6, 20, 0][step])
"""
ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    (path := tmp_path_factory.mktemp("callback") / "mine.py").write_text(CALLBACK)
    best = "best.metric=eval/callback/score", "best.keep=2", "best.patience=4"
    return *best, f"callbacks={path}:score", "num_steps=9", "eval.every=1", "checkpoint.keep=1"


@pytest.fixture(scope="module")
def ranked(train, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranked")
    train(folder, *settings)
    return folder


def kept(folder):
    return sorted(int(path.name) for path in folder.glob("checkpoints/[0-9]*"))


def export_step(folder):
    return json.loads((folder / "history.json").read_text())["export_step"]


def test_the_best_are_kept_and_exported_and_the_run_stops(train, ranked, tmp_path):
    lines, _, weights = runs.outcome(ranked)
    assert [line["best/step"] for line in lines] == [0, 1, 2, 2, 2, 2, 2]
    assert kept(ranked) == [2, 4, 6] and export_step(ranked) == 2
    train(tmp_path / "short", "num_steps=2")
    assert weights == runs.outcome(tmp_path / "short")[2]

    export.main([f"--workdir={ranked}", "--step=best", f"--output={tmp_path}/best"])
    assert (tmp_path / "best/model.safetensors").read_bytes() == weights
    policy = jgrpo.load(ranked, step="best", config=ONE_DEVICE)
    tiny.assert_trees_close(policy.params, tiny.load(tmp_path / "best")[1], 0)
    train(tmp_path / "branch", f"branch.workdir={ranked}", "branch.step=best", "num_steps=0")
    assert json.loads((tmp_path / "branch/history.json").read_text())["branched_from"]["step"] == 2


def test_a_stop_lasts_until_the_patience_is_raised(train, settings, ranked, tmp_path, caplog):
    shutil.copytree(ranked, tmp_path, dirs_exist_ok=True)
    train(tmp_path, *settings, "eval.temperature=1")
    assert runs.outcome(tmp_path) == runs.outcome(ranked) and "raise best.patience" in caplog.text
    train(tmp_path, *settings, "best.export=false")
    assert export_step(tmp_path) == 6
    assert train(tmp_path, *settings, "best.patience=6")[-1]["step"] == 9
    assert kept(tmp_path) == [2, 8, 9] and export_step(tmp_path) == 8


def test_a_step_that_is_saved_during_its_evaluation_is_ranked(
    train, settings, ranked, tmp_path, monkeypatch
):
    for step in 2, 3, 6:
        monkeypatch.setenv("STOP_AT", str(step))
        with pytest.raises(interrupts.Stopped):
            train(tmp_path, *settings)
        if step == 3:  # As if killed then: only step 2's line has its value.
            shutil.rmtree(tmp_path / "checkpoints/3")
    monkeypatch.delenv("STOP_AT")
    train(tmp_path, *settings)
    assert runs.outcome(tmp_path) == runs.outcome(ranked) and kept(tmp_path) == [2, 4, 6]


def test_a_new_machine_knows_the_best_without_the_metrics(train, settings, ranked, tmp_path):
    shutil.copytree(ranked / "checkpoints", tmp_path / "store")
    train(tmp_path / "run", *settings, f"checkpoint.dir={tmp_path}/store")
    assert runs.outcome(tmp_path / "run")[2] == runs.outcome(ranked)[2]


@pytest.mark.parametrize(
    "change", ["eval.temperature=1", "reward.non_stop_penalty=5", "best.metric="]
)
def test_another_measure_removes_no_earlier_best(train, ranked, settings, tmp_path, change, caplog):
    shutil.copytree(ranked, tmp_path, dirs_exist_ok=True)
    train(tmp_path, *(s for s in settings if "patience" not in s), change, "best.keep=1")
    assert "ranking starts again" in caplog.text
    assert kept(tmp_path) == ([2, 4, 9] if "metric" in change else [2, 4, 8, 9])


@pytest.mark.parametrize(
    ("metric", "change", "is_alike"),
    [
        ("eval/loss", {"config": {"eval": {"temperature": 1.0}}}, True),
        ("eval/source/a/loss", {"held_out_sha256": "other"}, False),
        ("eval/accuracy", {"held_out_answers_sha256": ["other"]}, False),
        ("eval/reward", {"reward_sha256": ["other"]}, False),
        ("eval/reward", {"config": {"reward": {"workers": 3}, "eval": {"every": 7}}}, True),
        ("eval/reward", {"config": {"rollout": {"temperature": 5.0}}}, True),
        ("eval/teacher_kl", {"config": {"rollout": {"temperature": 5.0}}}, False),
        ("eval/teacher_kl", {"teacher": "other"}, False),
    ],
)
def test_only_what_the_metric_depends_on_restarts_the_ranking(metric, change, is_alike):
    saved = {"config": {"best": {"metric": metric}}}
    current = saved | change | {"config": saved["config"] | change.get("config", {})}
    assert evaluates_alike(saved, current) == is_alike


def test_a_branch_that_only_gets_worse_exports_its_start(train, settings, ranked, tmp_path, caplog):
    branch = f"branch.workdir={ranked}", "branch.step=2", "branch.data"
    train(tmp_path, *settings, *branch, "eval.every=3", "num_steps=6")
    assert export_step(tmp_path) == 2 and "no step is better than the first" in caplog.text


def test_an_unknown_metric_shows_before_training(train, tmp_path):
    with pytest.raises(InputError, match="has only eval/accuracy, "):
        train(tmp_path, "best.metric=eval/acuracy")
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("keys", "values", "best", "is_over"),
    [
        ({"metric": "eval/loss"}, [3, 1, 2, 1], [1], True),
        ({"metric": "eval/loss", "goal": "highest", "keep": 2}, [3, 1, 4, 1], [2, 0], False),
        ({"metric": "eval/x", "min_gain": 0.5}, [1, 1.25, 1.5], [2], True),
        ({"metric": "eval/x", "min_gain": 0.5}, [1, 1.3, 1.6], [2], False),
        ({"metric": "eval/x", "keep": 3}, [None, 1, math.inf, None], [1], True),
    ],
)
def test_ties_directions_small_gains_and_gaps(keys, values, best, is_over):
    ranking, restored = (Ranking(BestConfig(patience=2, **keys)) for _ in range(2))
    for step, value in enumerate(values):
        ranking.see(step, {keys["metric"]: value})
    state = json.dumps({"ranking": ranking.get_state(range(9))}, allow_nan=False)
    restored.restore(json.loads(state), {})
    assert (restored.best(range(9)), restored.is_out_of_patience) == (best, is_over)
