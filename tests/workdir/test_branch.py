import json
import shutil

import pytest

from jgrpo.system import InputError
from tests import runs

SETTINGS = *runs.EVERYTHING, *runs.MODES["in flight"], "num_steps=8", "checkpoint.keep=9"
WHOLE = "branch.optimizer", "branch.data"


@pytest.fixture(scope="module")
def parent(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    train(folder, *SETTINGS)
    return folder


def contents(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


def history(folder):
    return json.loads((folder / "history.json").read_text())


def test_a_whole_branch_repeats_its_parent_and_only_reads_it(train, parent, tmp_path, caplog):
    before = contents(parent)
    train(tmp_path, *SETTINGS, f"branch.workdir={parent}", "branch.step=4", *WHOLE)
    metrics, traces, weights = runs.outcome(parent)
    (start, *own), *rest = runs.outcome(tmp_path)
    assert [own, *rest] == [metrics[5:], [t for t in traces if t["step"] > 4], weights]
    assert start["step"] == 4 and "eval/accuracy" in start and "loss" not in start
    assert contents(parent) == before and "no record" not in caplog.text
    assert history(tmp_path)["run"] != history(parent)["run"]
    assert history(tmp_path)["branched_from"] == {
        "workdir": str(parent),
        "dir": str(parent / "checkpoints"),
        "run": history(parent)["run"],
        "step": 4,
        "optimizer": True,
        "data": True,
    }


def test_without_the_optimizer_it_samples_alike_and_moves_otherwise(train, parent, tmp_path):
    lines = train(tmp_path, *SETTINGS, f"branch.workdir={parent}", "branch.step=4", "branch.data")
    lines = lines[1:]
    theirs = runs.lines(parent / "metrics.jsonl")[5:]
    assert lines[0]["grad_norm"] == theirs[0]["grad_norm"]
    assert lines[1]["grad_norm"] != theirs[1]["grad_norm"]


def test_the_weights_alone_start_a_run_as_their_export_would(train, parent, tmp_path, caplog):
    settings = "num_steps=2", "seed=3"
    train(tmp_path / "branch", *settings, f"branch.workdir={parent}")
    train(tmp_path / "export", *settings, f"model.name={parent}/export")
    assert runs.outcome(tmp_path / "branch") == runs.outcome(tmp_path / "export")
    train(tmp_path / "warm", *settings, f"branch.workdir={parent}", "branch.optimizer")
    cold, warm = (runs.outcome(tmp_path / name) for name in ("branch", "warm"))
    assert cold[0][:2] == warm[0][:2] and cold[2] != warm[2]

    assert "reference is model.name" not in caplog.text
    train(tmp_path / "kl", "num_steps=0", f"branch.workdir={parent}", "loss.kl_coef=0.05")
    assert "reference is model.name" in caplog.text


@pytest.mark.parametrize("taken", [(), WHOLE])
def test_a_branch_outlives_its_parent(train, parent, tmp_path, taken, caplog):
    copy, child = shutil.copytree(parent, tmp_path / "parent"), tmp_path / "child"
    settings = *SETTINGS, f"branch.workdir={copy}", "branch.step=4", *taken
    train(child, *settings)
    whole = runs.outcome(child)
    first, *later = sorted(child.glob("checkpoints/[0-9]*"))
    for folder in copy, child / "export", *later:
        shutil.rmtree(folder)
    train(child, *settings)
    assert f"resuming after step {first.name}" in caplog.text and "no record" not in caplog.text
    assert runs.outcome(child) == whole
    with pytest.raises(InputError, match=r"different run: branch\.step was '4' and is now '2'"):
        train(child, *settings, "branch.step=2")
    train(child, *SETTINGS)
    assert history(child)["branched_from"]["step"] == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("branch.step=3", r"no checkpoint of step 3, only of \[2, 4, 6, 8\]"),
        ("branch.step=best", "has no best checkpoint"),
        ("branch.step=last", "branch.step must be a whole number or best"),
        ("branch.workdir=nowhere", "cannot branch: nowhere has no checkpoint"),
        ("branch.workdir= branch.data", "need branch.workdir"),
        ("lora.rank=2", "take the weights .* LoRA settings differ"),
        ("branch.optimizer optimizer.kind=sgd", "optimizer.kind was .* unset branch.optimizer"),
        ("branch.data seed=1", "seed was 0 .* unset branch.data"),
        ("branch.data", "counts on from step 8, so raise num_steps"),
    ],
)
def test_a_refused_branch_leaves_its_workdir_free(train, parent, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, *SETTINGS, f"branch.workdir={parent}", *settings.split())
    assert not [*tmp_path.glob("*.json*"), *tmp_path.glob("checkpoints/*")]


def test_a_run_cannot_branch_into_itself(train, parent, tmp_path):
    shutil.copytree(parent, tmp_path, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"different run: branch\.workdir was ''"):
        train(tmp_path, *SETTINGS, f"branch.workdir={tmp_path}")
