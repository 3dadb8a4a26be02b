"""No run changes another's files, and a workdir's history matches how its weights were trained."""

import contextlib
import json
import random
import shutil
import signal

import pytest

from jgrpo import export
from jgrpo.learner import descent
from jgrpo.ops.checksums import checksums_of, json_checksum
from jgrpo.rollout.collector import Collector
from jgrpo.system import InputError, RunError, interrupts
from jgrpo.workdir.checkpoint_dir import Lease
from tests import tiny
from tests.runs import lines, outcome

RATE = "optimizer.learning_rate"
KEEPING = "data.eval=", "checkpoint.every=1", "checkpoint.keep=9"


def contents(*folders):
    return {p: p.is_file() and p.read_bytes() for f in folders for p in f.rglob("*")}


def steps(folder):
    return sorted(int(path.name) for path in folder.glob("[0-9]*"))


def read(path):
    return json.loads(path.read_text())


def progress(folder, step):
    return read(folder / f"{step}/progress/metadata")


def rates(history, last):
    """Returns the learning rate of each step up to `last`, according to a history."""
    own = {s["from_step"]: s["settings"][RATE] for s in history["spans"] if RATE in s["settings"]}
    return [own[max(start for start in own if start <= step)] for step in range(1, last + 1)]


@pytest.fixture(scope="module")
def original(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    train(folder, *KEEPING, "num_steps=4")
    return folder


@pytest.fixture
def first(original, tmp_path):
    """Returns a copy of a run of 4 steps, with a checkpoint of each."""
    return shutil.copytree(original, tmp_path / "first")


def test_a_new_workdir_branches_from_another_runs_checkpoints(train, first, tmp_path, caplog):
    before, second = contents(first), tmp_path / "second"
    settings = "data.eval=", "checkpoint.every=1", f"checkpoint.dir={first}/checkpoints"
    assert [line["step"] for line in train(second, *settings, "num_steps=6")] == [4, 5, 6]
    assert "this run is a branch" in caplog.text
    assert (contents(first) == before, steps(second / "checkpoints")) == (True, [5, 6])
    origin = read(second / "history.json")["branched_from"]
    assert (origin["dir"], origin["step"]) == (f"{first}/checkpoints", 4)
    assert origin["run"] == read(first / "history.json")["run"]

    train(first, *KEEPING, "num_steps=7")
    train(second, *settings, "num_steps=7")
    assert steps(first / "checkpoints") == [1, 2, 3, 4, 5, 6, 7]
    assert outcome(second)[2] == outcome(first)[2]


def test_a_branch_sets_no_damaged_checkpoint_aside(train, first, tmp_path):
    shutil.rmtree(first / "checkpoints/4/params")
    before = contents(first)
    train(tmp_path / "second", "data.eval=", "num_steps=3", f"checkpoint.dir={first}/checkpoints")
    assert (contents(first) == before, steps(tmp_path / "second/checkpoints")) == (True, [3])
    export.main([f"--workdir={tmp_path}/second"])
    assert (tmp_path / "second/export-3/model.safetensors").exists()


def test_only_the_same_run_goes_on_in_the_folder_of_one_that_is_gone(train, first, tmp_path):
    saved = (first / "checkpoints").rename(tmp_path / "saved")
    shutil.rmtree(first)
    settings = *KEEPING, "num_steps=5", f"checkpoint.dir={saved}"
    before = contents(saved)
    for change, message in [
        ("checkpoint.keep=2", "checkpoint.keep was 9 and is now 2.*take_over"),
        (f"{RATE}=0.5", "learning_rate was 0.01 and is now 0.5"),
    ]:
        with pytest.raises(InputError, match=message):
            train(first, *settings, change)
    assert contents(saved) == before
    train(tmp_path / "new", *settings, "rollout.slots=32")
    assert (steps(saved), steps(tmp_path / "new/checkpoints")) == ([1, 2, 3, 4, 5], [])
    shutil.rmtree(tmp_path / "new")
    train(tmp_path / "newer", *settings, "num_steps=6", "checkpoint.keep=2", "checkpoint.take_over")
    assert steps(saved) == [5, 6]


def test_a_run_is_kept_out_of_another_runs_folders(train, first, tmp_path):
    second = tmp_path / "second"
    train(second, *KEEPING, "num_steps=1")
    orphans = shutil.copytree(first / "checkpoints", tmp_path / "orphans")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/checkpoints").symlink_to(first / "checkpoints")
    before = contents(first, orphans)
    for workdir, folder, message in [
        (second, first / "checkpoints", f"belongs to the run in {first}"),
        (second, orphans, "belongs to another run"),
        (tmp_path / "new", first, f"belongs to the run in {first}"),
        (tmp_path / "new", first / "export/saved", f"belongs to the run in {first}"),
        (tmp_path / "linked", "", f"belongs to the run in {first}"),
        (first / "checkpoints", "", f"is among the files of {first}"),
    ]:
        with pytest.raises(InputError, match=message):
            train(workdir, *KEEPING, "num_steps=6", f"checkpoint.dir={folder}")
    assert contents(first, orphans) == before


def test_a_folder_is_its_runs_before_the_first_checkpoint(train, tmp_path):
    settings = *KEEPING, "num_steps=2", f"checkpoint.dir={tmp_path}/saved"
    with stopping_after(0), pytest.raises(interrupts.Stopped):
        train(tmp_path / "first", *settings)
    with pytest.raises(InputError, match=f"belongs to the run in {tmp_path}/first"):
        train(tmp_path / "second", *settings)


def test_a_run_stops_if_one_on_another_machine_takes_its_folder(train, tmp_path, monkeypatch):
    def begin(self, version, real=Collector.begin):
        if version == 2:
            Lease(tmp_path / "saved").take(tmp_path / "run")
        real(self, version)

    monkeypatch.setattr(Collector, "begin", begin)
    with pytest.raises(RunError, match="has started to use"):
        train(tmp_path / "run", *KEEPING, "num_steps=4", f"checkpoint.dir={tmp_path}/saved")
    assert steps(tmp_path / "saved") == [1, 2]


def test_changed_settings_are_recorded_once_they_have_trained(train, first, caplog):
    before = [(first / name).read_bytes() for name in ("config.json", "history.json")]
    train(first, *KEEPING, "num_steps=4", f"{RATE}=0.5")
    assert f"no step is left to train, so {RATE} changed nothing" in caplog.text
    assert [(first / name).read_bytes() for name in ("config.json", "history.json")] == before

    train(first, *KEEPING, "num_steps=6", f"{RATE}=0.001")
    history = read(first / "history.json")
    assert history["spans"][1:] == [{"from_step": 5, "settings": {"num_steps": 6, RATE: 0.001}}]
    assert (rates(history, 6), history["export_step"]) == ([0.01] * 4 + [0.001] * 2, 6)
    assert read(first / "config.json")["optimizer"]["learning_rate"] == 0.001


def test_a_checkpoint_that_a_stop_saved_is_missed_when_it_is_gone(train, tmp_path):
    settings = "data.eval=", "num_steps=9", f"checkpoint.dir={tmp_path}/saved"
    with stopping_after(2), pytest.raises(interrupts.Stopped):
        train(tmp_path / "run", *settings)
    with pytest.raises(InputError, match="lacks this run's checkpoint of step 2"):
        train(tmp_path / "run", *settings, f"checkpoint.dir={tmp_path}/other")
    shutil.rmtree(tmp_path / "saved")
    with pytest.raises(InputError, match="are gone"):
        train(tmp_path / "run", *settings)


def test_a_copy_of_a_workdir_branches_and_is_then_another_run(train, tmp_path):
    first, copy, saved = tmp_path / "first", tmp_path / "copy", tmp_path / "saved"
    train(first, *KEEPING, "num_steps=2", f"checkpoint.dir={saved}")
    twin = shutil.copytree(first, tmp_path / "twin")
    train(shutil.copytree(first, copy), *KEEPING, "num_steps=3", f"checkpoint.dir={saved}")
    assert (steps(saved), steps(copy / "checkpoints")) == ([1, 2], [2, 3])
    with pytest.raises(InputError, match=f"belongs to the run in {first}"):
        train(tmp_path / "new", *KEEPING, f"checkpoint.dir={saved}/2")

    first_line = (twin / "metrics.jsonl").read_text().splitlines(keepends=True)[0]
    # Cuts the metrics back to what a kill just after the save of step 2 would leave.
    (twin / "metrics.jsonl").write_text(first_line)
    train(twin, *KEEPING, "num_steps=3", f"checkpoint.dir={shutil.copytree(saved, twin / 'own')}")
    train(first, *KEEPING, "num_steps=3", f"checkpoint.dir={saved}", f"{RATE}=0.002")
    others = shutil.copytree(saved, tmp_path / "others")
    with pytest.raises(InputError, match="belongs to another run"):
        train(twin, *KEEPING, "num_steps=4", f"checkpoint.dir={others}")


def test_a_longer_run_whose_new_steps_get_no_reward_fails(train, first):
    with pytest.raises(InputError, match="nothing was trained from step 5 on"):
        train(first, *KEEPING, "num_steps=5", reward="none")
    assert read(first / "history.json")["export_step"] == 4


def test_a_change_to_the_rewards_code_is_recorded(train, files, tmp_path, caplog):
    code = shutil.copy(files / "rewards.py", tmp_path / "f.py")
    settings = "data.eval=", f"reward.function={code}:sevens"
    train(tmp_path / "run", *settings, "num_steps=1")
    code.write_text(code.read_text().replace("[text.count", "[-text.count"))
    train(tmp_path / "run", *settings, "num_steps=2")
    assert "the code of reward.function has changed" in caplog.text
    changes = read(tmp_path / "run/history.json")["spans"][1]["settings"]
    assert set(changes) == {"num_steps", "reward_sha256"}


def test_a_workdir_without_a_history_resumes(train, first):
    (first / "history.json").unlink()
    for path in first.glob("checkpoints/*/progress/metadata"):
        old = {key: value for key, value in read(path).items() if key not in ("history", "sha256")}
        del old["config"]["loss"]["advantage_eps"]
        path.write_text(json.dumps(old | {"sha256": json_checksum(old)}))
    train(first, *KEEPING, "num_steps=4")
    train(first, *KEEPING, "num_steps=5", "loss.advantage_eps=1e-4")
    known, later = read(first / "history.json")["spans"]
    assert known["from_step"] == 4  # Earlier steps may have had other settings.
    assert later == {"from_step": 5, "settings": {"num_steps": 5, "loss.advantage_eps": 1e-4}}


@contextlib.contextmanager
def stopping_after(step):
    def begin(self, version, real=Collector.begin):
        if version == step:
            signal.raise_signal(signal.SIGTERM)
        real(self, version)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Collector, "begin", begin)
        yield


def own_folder(workdir):
    """Returns the workdir's checkpoint folder, or None if no run has started there."""
    if not (workdir / "config.json").exists():
        return None
    return workdir / (read(workdir / "config.json")["checkpoint"]["dir"] or "checkpoints")


@pytest.fixture
def rates_of(monkeypatch):
    """Maps the checksum of each set of weights to the learning rates that really produced it."""

    def apply(optimizer, layout, state, gradient, rate, real=descent.apply_gradient):
        before = known.get(checksum_of(state.params), [])
        state = real(optimizer, layout, state, gradient, rate)
        known[checksum_of(state.params)] = [*before, rate]
        return state

    known = {}
    monkeypatch.setattr(descent, "apply_gradient", apply)
    return known


def checksum_of(params):
    return checksums_of("params", params)["params"]


def newest(workdir):
    """Returns the folder, step and progress of the run's newest checkpoint, or None."""
    if (folder := own_folder(workdir)) and (step := max(steps(folder), default=0)):
        saved = progress(folder, step)
        if saved["history"]["run"] == read(workdir / "history.json")["run"]:
            return folder, step, saved
    return None


def check_record(workdir, rates_of):
    _, step, saved = newest(workdir)
    history, truth = read(workdir / "history.json"), rates_of[saved["checksums"]["params"]]
    assert rates(history, step) == rates(saved["history"], step) == truth
    assert 1e30 not in truth
    assert read(workdir / "config.json")["optimizer"]["learning_rate"] == truth[-1]
    for line in lines(workdir / "metrics.jsonl"):
        assert line["learning_rate"] == rates(history, line["step"])[-1]
    assert (workdir / "export").exists() == bool(history["export_step"])
    if history["export_step"]:
        exported = checksum_of(tiny.load(workdir / "export")[1])
        assert rates_of[exported] == truth[: history["export_step"]]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_commands_in_a_random_order_against_two_workdirs(train, tmp_path, rates_of, seed):
    rng, workdirs, shared = random.Random(seed), [tmp_path / "a", tmp_path / "b"], tmp_path / "s"
    usual, seen = {}, set()
    for _ in range(24):
        mine, other = rng.sample(workdirs, 2)
        if rng.random() < 0.2:  # Simulates losing the machine that holds this workdir.
            shutil.rmtree(mine, ignore_errors=True)
            usual.pop(mine, None)
        named = rng.choice(["", shared, shared, own_folder(other) or ""])
        named = usual.setdefault(mine, named) if rng.random() < 0.8 else named
        done = max(steps(own_folder(mine) or mine / (named or "checkpoints")), default=0)
        settings = [
            *("data.eval=", "checkpoint.every=1", f"checkpoint.dir={named}"),
            f"checkpoint.keep={rng.choice([2, 2, 9])}",
            f"num_steps={max(1, done + rng.randrange(4))}",
            f"{RATE}={rng.choice([1e-3, 1e-3, 1e-3, 2e-3, 2e-3, 1e30])}",
        ]
        theirs = [other, *(newest(other) or ())[:1]]
        before = contents(*theirs)
        try:
            with stopping_after(done + rng.choice([0, 1, 9, 9, 9])):
                train(mine, *settings)
            seen.add("branch" if read(mine / "history.json")["branched_from"] else "done")
        except (interrupts.Stopped, InputError, RunError) as error:
            seen.add(type(error).__name__)
        assert contents(*theirs) == before
        for workdir in filter(newest, workdirs):
            check_record(workdir, rates_of)
    assert seen >= {"done", "branch", "Stopped", "InputError"}
