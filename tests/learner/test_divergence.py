"""Weights that are not finite, or no longer trainable, are never saved or exported."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from jgrpo import export
from jgrpo import train as command
from jgrpo.learner import descent
from jgrpo.system import InputError, RunError, interrupts
from jgrpo.workdir.checkpoints import Checkpoints
from tests.runs import lines, outcome
from tests.workdir.test_ownership import stopping_after
from tests.workdir.test_resume import checkpoints

QUICK = "data.eval=", "checkpoint.keep=1"


@pytest.fixture(scope="module")
def sound(train, tmp_path_factory):
    """Returns a folder with a healthy run of 4 steps in `4`, and its state after 2 steps in `2`."""
    folder = tmp_path_factory.mktemp("sound")
    train(folder / "4", *QUICK, "num_steps=2")
    shutil.copytree(folder / "4", folder / "2")
    train(folder / "4", *QUICK, "num_steps=4")
    return folder


@pytest.mark.parametrize(
    ("rate", "symptom"),
    [("1e39", "left weights that are not finite"), ("1e30", "no longer give a finite gradient")],
)
def test_one_wild_step_is_neither_saved_nor_exported(flags, tmp_path, capsys, rate, symptom):
    with pytest.raises(SystemExit, match="1"):
        command.main(flags(tmp_path, *QUICK, "num_steps=1", f"optimizer.learning_rate={rate}"))
    error = capsys.readouterr().err
    assert symptom in error
    assert "lower optimizer.learning_rate" in error
    assert (checkpoints(tmp_path), (tmp_path / "export").exists()) == ([], False)


@pytest.mark.parametrize(
    ("every", "symptom", "last"), [(1, "no longer give", 2), (50, "3 updates in a row", 5)]
)
def test_the_last_good_checkpoint_stays_and_resumes_at_a_lower_rate(
    train, sound, tmp_path, every, symptom, last
):
    run = shutil.copytree(sound / "2", tmp_path / "run")
    wild = "num_steps=20", "optimizer.learning_rate=1e30", f"checkpoint.every={every}"
    with pytest.raises(RunError, match=symptom):
        train(run, *QUICK, *wild)
    assert (checkpoints(run), lines(run / "metrics.jsonl")[-1]["step"]) == (["2"], last)
    assert json.loads((run / "config.json").read_text())["optimizer"]["learning_rate"] == 0.01
    train(run, *QUICK, "num_steps=4")
    assert outcome(run) == outcome(sound / "4")


def test_a_signal_does_not_save_diverged_weights(train, sound, tmp_path, caplog):
    run = shutil.copytree(sound / "2", tmp_path / "run")
    with stopping_after(3), pytest.raises(interrupts.Stopped):
        train(run, *QUICK, "num_steps=9", "optimizer.learning_rate=1e30")
    assert (checkpoints(run), "has diverged" in caplog.text) == (["2"], True)


def test_skipped_updates_that_are_not_in_a_row_stop_nothing(train, tmp_path, monkeypatch):
    def step(self, *arguments, real=descent.Descent.step, **options):
        with monkeypatch.context() as patch:
            if next(is_spoilt):
                patch.setattr(descent, "_norm", lambda _: math.inf)
            return real(self, *arguments, **options)

    is_spoilt = iter([1, 1, 0, 1, 1, 0, 1])
    monkeypatch.setattr(descent.Descent, "step", step)
    settings = "data.eval=", "checkpoint.every=1", "checkpoint.keep=9"
    assert sum(line["updates/skipped"] for line in train(tmp_path, *settings, "num_steps=6")) == 4
    assert checkpoints(tmp_path) == ["3", "6"]
    with pytest.raises(InputError, match="no update had a finite gradient"):
        train(tmp_path / "short", *settings, "num_steps=1")


@pytest.mark.parametrize("more", [[], ["lora.rank=2", "export.format=adapter"]])
def test_weights_beyond_float16_are_not_exported_in_it(train, tmp_path, capsys, more):
    settings = *QUICK, "num_steps=1", "optimizer.learning_rate=1e5", *more
    with pytest.raises(RunError, match=r"reaches 1e\+05, which float16 cannot hold"):
        train(tmp_path, *settings, "export.dtype=float16")
    with pytest.raises(SystemExit, match="2"):
        export.main([f"--workdir={tmp_path}", "--dtype=float16"])
    assert "float16 cannot hold" in capsys.readouterr().err
    assert not list(tmp_path.glob("*export*"))
    train(tmp_path, *settings, "export.dtype=bfloat16")
    assert json.loads((tmp_path / "config.json").read_text())["export"]["dtype"] == "bfloat16"


def test_a_model_with_a_nan_is_refused(train, tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    tensors["model.norm.weight"][3] = np.nan
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    with pytest.raises(InputError, match="hold an infinity or a NaN"):
        train(tmp_path / "run", *QUICK, f"model.name={model}")


def test_a_checkpoint_that_holds_nans_counts_as_damaged(
    train, sound, tmp_path, monkeypatch, caplog
):
    def save(self, step, state, *rest, real=Checkpoints.save):
        real(self, step, state._replace(params=jax.tree.map(lambda x: x / 0, state.params)), *rest)

    run = shutil.copytree(sound / "2", tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save)
        train(run, "data.eval=", "num_steps=3")
    train(run, "data.eval=", "num_steps=4")
    assert "its params are not finite" in caplog.text
    assert outcome(run) == outcome(sound / "4")
