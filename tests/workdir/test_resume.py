"""Runs that are stopped, killed or damaged, and then resumed."""

import json
import os
import resource
import shutil
import signal
import threading

import pytest

from jgrpo import export
from jgrpo.learner.descent import Descent
from jgrpo.rollout.collector import Collector
from jgrpo.rollout.evaluation import Evaluation
from jgrpo.system import InputError, interrupts
from jgrpo.workdir.ownership import claim
from jgrpo.workdir.records import MetricsLog
from tests import runs, tiny
from tests.runs import MODES, lines, outcome


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture
def copy(finished, tmp_path):
    """Returns a copy of a run of 20 steps, with checkpoints of steps 18 and 20."""
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    "mode",
    [pytest.param(own, marks=[] if own == "in flight" else pytest.mark.slow) for own in MODES],
)
def test_a_signal_in_any_phase_saves_and_the_run_ends_with_the_same_bits(
    train, files, tmp_path, monkeypatch, mode
):
    settings = *runs.EVERYTHING, *MODES[mode], f"data.train={files}/many.jsonl", "num_epochs=2"
    settings += "checkpoint.every=0", "trainer.minibatches=2"
    whole = train(tmp_path / "whole", *settings, reward="has_seven")
    assert sum(line["groups/filtered"] for line in whole[1:]) > 0
    assert whole[-1]["step"] < 30  # Active sampling used the rows faster.

    def signal_at(owner, method, call, number):
        original, calls = getattr(owner, method), iter(range(1, 10**6))

        def wrapper(*args, **options):
            if next(calls) == call:
                signal.raise_signal(number)
            return original(*args, **options)

        with monkeypatch.context() as patch, pytest.raises(interrupts.Stopped) as stop:
            patch.setattr(owner, method, wrapper)
            train(tmp_path / "broken", *settings, reward="has_seven")
        return stop.value.status, max(map(int, checkpoints(tmp_path / "broken")), default=0)

    assert signal_at(Evaluation, "run", 1, signal.SIGINT) == (130, 0)
    # A signal in the first of step 3's two updates abandons the step.
    assert signal_at(Descent, "step", 5, signal.SIGTERM) == (143, 2)
    # A signal in its last update lets step 3 finish and be saved.
    assert signal_at(Descent, "step", 2, signal.SIGTERM) == (143, 3)
    assert signal_at(Evaluation, "run", 1, signal.SIGINT) == (130, 5)
    assert signal_at(Collector, "begin", 4, signal.SIGINT) == (130, 7)
    train(tmp_path / "broken", *settings, reward="has_seven")
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_sigkill_at_random_moments(flags, files, tmp_path, mode):
    def arguments(name):
        settings = *runs.EVERYTHING, *MODES[mode], f"data.train={files}/many.jsonl"
        return flags(tmp_path / name, *settings, "num_steps=40", reward="has_seven")

    assert runs.finish(runs.launch(arguments("whole")))[0] == 0
    runs.kill_and_resume(arguments("killed"), tmp_path / "killed", kills=3, seed=0)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")
    metrics = lines(tmp_path / "whole/metrics.jsonl")[1:]
    assert all(any(line[name] for line in metrics) for name in ("kl", "groups/excluded"))


@pytest.mark.slow
def test_sigkill_in_a_run_whose_stragglers_move_to_fewer_slots(train, flags, tmp_path, widths):
    settings = "rollout.max_new_tokens=70", "rollout.slots=32", "trainer.pack_length=256"
    settings += "optimizer.learning_rate=2e-4", "data.eval=", "checkpoint.every=2"
    train(tmp_path / "watched", *settings, "num_steps=1")
    assert set(widths) == {32, 16, 8}

    # Both runs are subprocesses, since this process's simulated devices change the rounding.
    whole, killed = (flags(tmp_path / n, *settings, "num_steps=30") for n in ("whole", "killed"))
    assert runs.finish(runs.launch(whole))[0] == 0
    runs.kill_and_resume(killed, tmp_path / "killed", kills=2, seed=0)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_sigterm_to_all_its_processes_stops_a_run_that_waits_for_a_reward(flags, tmp_path):
    settings = "num_steps=9", "data.eval=", "reward.timeout=5000", "deterministic"
    with runs.launch(flags(tmp_path, *settings, reward="hangs_later")) as process:
        runs.read_until(process, "step 3/9")
        os.killpg(process.pid, signal.SIGTERM)
        status, output = runs.finish(process)
    assert (status, checkpoints(tmp_path), "saved step 3" in output) == (143, ["3"], True)
    assert "Traceback" not in output


@pytest.mark.slow
def test_sigkill_leaves_neither_a_stuck_reward_nor_its_child(flags, tmp_path):
    with runs.launch(
        flags(tmp_path, "data.eval=", "reward.timeout=5000", reward="stuck")
    ) as process:
        runs.read_until(process, "stuck")
        process.kill()
        assert runs.finish(process)[0] == -signal.SIGKILL


def test_a_save_that_fails_on_the_way_out_is_reported(train, tmp_path, monkeypatch, caplog):
    def write(*_):
        shutil.rmtree(tmp_path / "checkpoints")
        (tmp_path / "checkpoints").touch()
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(MetricsLog, "write", write)
    with pytest.raises(interrupts.Stopped):
        train(tmp_path, "num_steps=9", "data.eval=")
    assert "cannot write the checkpoint of step 1" in caplog.text


def test_a_failure_in_another_thread_ends_the_run(train, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="must return a finite number"):
        train(tmp_path / "a", "num_steps=9", "stream.async_steps=2", reward="malformed_later")
    assert checkpoints(tmp_path / "a")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("scorer")]

    def begin(*_):
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()

    monkeypatch.setattr(Collector, "begin", begin)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "b", "num_steps=9")


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(flags, train, tmp_path):
    settings = "checkpoint.keep=1", "checkpoint.every=1", "traces.enabled=false", "data.eval="
    train(tmp_path, *settings, "num_steps=1")

    # The file size limit would truncate the files of these caches too.
    no_caches = {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONDONTWRITEBYTECODE": "1"}
    process = runs.launch(flags(tmp_path, *settings, "num_steps=9"), env=os.environ | no_caches)
    # Room for metrics, not for weights. TensorStore splits those by timing, at times to 40 kB.
    process.rlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))
    status, output = runs.finish(process)
    assert (status, "Traceback" in output) == (1, False), output
    assert "error: cannot write the checkpoint of step 2" in output
    assert [line["step"] for line in train(tmp_path, *settings, "num_steps=2")] == [1, 2]
    assert checkpoints(tmp_path) == ["2"]


def largest(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "a bit of the weights": lambda step: flip(largest(step / "params")),
    "moments cut short": lambda step: os.truncate(largest(step / "moments"), 100),
    "no weights": lambda step: shutil.rmtree(step / "params"),
    "a digit": lambda step: edit(step / "progress/metadata", '"groups": 80', '"groups": 81'),
    "every file empty": lambda step: [os.truncate(p, 0) for p in step.rglob("*") if p.is_file()],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_loudly(train, finished, copy, caplog, damage):
    DAMAGE[damage](copy / "checkpoints/20")
    train(copy, "num_steps=20", "eval.every=8", "checkpoint.every=6")
    assert "FELL BACK to step 18" in caplog.text and "TensorStore details" not in caplog.text
    assert checkpoints(copy) == ["18", "20", "damaged-20"]
    assert outcome(copy) == outcome(finished)


def test_an_empty_config_is_restored_from_the_checkpoint(train, finished, copy, capsys):
    (copy / "config.json").write_text("")
    export.main([f"--workdir={copy}"])
    assert (copy / "export-20/model.safetensors").read_bytes() == outcome(finished)[2]
    train(copy, "num_steps=20", "eval.every=8", "checkpoint.every=6")
    assert (
        "config.json was damaged or gone, and is restored from step 20" in capsys.readouterr().err
    )
    assert (copy / "config.json").read_text() == (finished / "config.json").read_text()


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_is_touched(train, finished, copy):
    edit(copy / "checkpoints/20/progress/metadata", '"format_version": 2', '"format_version": 3')
    with pytest.raises(InputError, match="has format 3"):
        train(copy, "num_steps=20")
    for step in ("18", "20"):
        shutil.rmtree(copy / "checkpoints" / step / "progress")
    with pytest.raises(InputError, match="no checkpoint is whole"):
        train(copy, "num_steps=20")
    assert (checkpoints(copy), outcome(copy)) == (["18", "20"], outcome(finished))


def test_a_finished_run_stays_or_goes_on_but_is_not_mixed_with_another(train, finished, copy):
    for setting, message in [
        ("seed=1", "seed was 0 and is now 1"),
        ("data.system_prompt=abc", "prompts differ; data.system_prompt was"),
        ("num_steps=19", "step 20 is beyond"),
        ("optimizer.warmup_steps=21", "exceeds the run's 20 steps"),
        (f"checkpoint.dir={copy}/elsewhere", "lacks this run's checkpoint of step 20"),
        (f"checkpoint.dir={copy}/export", "a folder of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            train(copy, "num_steps=20", setting)
    with claim(copy), pytest.raises(InputError, match="another run is using"):
        train(copy, "num_steps=21")
    train(copy, "num_steps=20")
    assert outcome(copy) == outcome(finished)
    assert [line["step"] for line in train(copy, "num_steps=22")] == list(range(23))
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(InputError, match="are gone, and starting again would overwrite"):
        train(copy, "num_steps=22")


@pytest.mark.parametrize(
    ("file", "kept", "gap"),
    [
        ("metrics.jsonl", range(15), "metrics.jsonl has no record of 5 steps, from 15 to 19"),
        ("metrics.jsonl", {*range(21)} - {7}, "metrics.jsonl has no record of step 7,"),
        ("traces/run_rollouts_000000.jsonl", range(18 * 32), "traces has no record of 2 steps"),
        ("metrics.jsonl", range(20), None),  # The checkpoint holds its step's line.
    ],
)
def test_a_gap_in_the_records_is_reported(train, copy, caplog, file, kept, gap):
    whole = (copy / file).read_text().splitlines(keepends=True)
    (copy / file).write_text("".join(line for i, line in enumerate(whole) if i in kept))
    train(copy, "num_steps=21", "data.eval=")
    assert caplog.text.count("has no record") == bool(gap)
    assert (gap or "") in caplog.text


def test_another_model_under_the_same_name_is_refused(train, tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    train(tmp_path / "run", "num_steps=1", f"model.name={model}", "loss.kl_coef=0.1")
    train(tmp_path / "run", "num_steps=1", f"model.name={model}/")
    flip(model / "model.safetensors")
    with pytest.raises(InputError, match="KL term's reference, differ"):
        train(tmp_path / "run", "num_steps=2", f"model.name={model}", "loss.kl_coef=0.1")
    tiny.write_config(model, num_hidden_layers=3)
    with pytest.raises(InputError, match="the model's layers was 2 and is now 3"):
        train(tmp_path / "run", "num_steps=2", f"model.name={model}")


@pytest.mark.slow
def test_other_sampling_settings_and_another_mesh_keep_the_prompts_in_flight(train, tmp_path):
    settings = *MODES["in flight"], "rollout.slots=48"
    train(tmp_path, *settings, "num_steps=2")
    with pytest.raises(InputError, match=r"rollout\.group_size was 8"):
        train(tmp_path, *settings, "num_steps=4", "rollout.group_size=4")
    metrics = train(tmp_path, "num_steps=5", "rollout.max_new_tokens=2", mesh="1x2x2")
    assert metrics[3]["groups/expired"] > 0
    assert max(line["response/max_length"] for line in metrics[3:]) == 2
    assert [trace["rollout_id"] for trace in outcome(tmp_path)[1]] == list(range(5 * 32))


def test_checkpoints_elsewhere_resume_in_an_empty_workdir(train, files, tmp_path, caplog):
    elsewhere = f"checkpoint.dir={tmp_path}/saved"
    train(tmp_path / "whole", "num_steps=4")
    train(tmp_path / "first", "num_steps=2", elsewhere)
    shutil.rmtree(tmp_path / "first")
    (tmp_path / "a.jsonl").write_text((files / "train.jsonl").read_text().replace('"7"', '"8"'))
    metrics = train(tmp_path / "second", "num_steps=4", elsewhere, f"data.train={tmp_path}/a.jsonl")
    assert f"the run in {tmp_path}/first wrote" in caplog.text
    assert "metrics.jsonl has no record of step 1," in caplog.text
    assert sorted(path.name for path in (tmp_path / "saved").glob("[0-9]*")) == ["2", "4"]
    assert "but their answers are not" in caplog.text
    assert [line["step"] for line in metrics] == [2, 3, 4]
    export.main([f"--workdir={tmp_path}/second"])
    assert (tmp_path / "second/export-4/model.safetensors").read_bytes() == outcome(
        tmp_path / "whole"
    )[2]


def test_a_checkpoint_of_format_1_resumes(train, tmp_path):
    train(tmp_path / "whole", "num_steps=4")
    train(tmp_path / "old", "num_steps=3")
    path = tmp_path / "old/checkpoints/3/progress/metadata"
    kept = {k: json.loads(path.read_text())[k] for k in ("config", "prompts_sha256", "model")}
    old = {"format_version": 1, "stream": {"prompts": {"next_index": 12}, "drawn": 12}}
    path.write_text(json.dumps(kept | old))
    train(tmp_path / "old", "num_steps=4")
    assert outcome(tmp_path / "old")[1:] == outcome(tmp_path / "whole")[1:]
