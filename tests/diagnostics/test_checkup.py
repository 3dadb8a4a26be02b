"""`python -m jgrpo.check`."""

import re
import time

import jax
import psutil
import pytest

from jgrpo import check
from jgrpo.diagnostics.checkup import child, resume, runner, timings
from jgrpo.models.chips import CHIPS
from jgrpo.ops.attention import Kernel


@pytest.mark.slow
def test_the_command_writes_its_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    check.main(["--layers=1", "--tokens=64", "--slots=2"])
    (path,) = tmp_path.glob("runs/check-*.md")
    rows = dict(re.findall(r"(?m)^\| (.+?) +\| (.+?) +\|$", path.read_text())[1:])
    assert list(rows) == ["model", "sampling attention", "decode", "attention", "update", "resume"]
    assert re.search(r"tokens/s, [\d.]+% of \d+ GB/s", rows["decode"])
    assert re.search(r"tokens/s, [\d.]+% of [\d.]+ TFLOP/s", rows["update"])
    assert "are an uninterrupted run's, bit for bit" in rows["resume"]
    assert f"update: {rows['update']}" in capsys.readouterr().out


def test_parts_that_miss_their_deadlines_are_stopped_and_reported(tmp_path, monkeypatch):
    def check_resume(*arguments):
        saved.append(table.read_text())
        return resume.check_resume(*arguments)

    table, saved, before = tmp_path / "table.md", [], psutil.Process().children()
    monkeypatch.setattr(runner, "DEADLINES", dict.fromkeys(runner.DEADLINES, 0))
    monkeypatch.setattr(runner, "check_resume", check_resume)
    with pytest.raises(SystemExit, match="1"):
        check.main([f"--output={table}"])
    assert [text.count("did not finish") for text in (*saved, table.read_text())] == [2, 3]
    assert set(psutil.Process().children()) <= set(before)


def test_a_parts_own_error_is_its_cause():
    ending = child.run_module(["jgrpo.check", "--layers=0"], time.monotonic() + 60)
    assert ending.cause.startswith("it ended with status 2: --layers must be at least 1")


def test_the_cause_of_a_crash_is_not_jaxs_footer(tmp_path, monkeypatch):
    (tmp_path / "crash.py").write_text("import jax\njax.jit(lambda: {}['lost'])()")
    monkeypatch.chdir(tmp_path)
    ending = child.run_module(["crash"], time.monotonic() + 60)
    assert "For simplicity" in ending.output and ending.cause.endswith("KeyError: 'lost'")


@pytest.mark.parametrize(
    ("said", "weights", "message"),
    [("", b"same", "left no checkpoint"), ("resuming after step 3", b"other", "are not an")],
)
def test_a_resume_that_is_not_exact_fails(tmp_path, monkeypatch, said, weights, message):
    def run_module(arguments, _):
        is_whole = arguments[1].endswith("whole")
        (export := tmp_path / ("whole" if is_whole else "resumed") / "export").mkdir(
            0o777, True, True
        )
        (export / "model.safetensors").write_bytes(b"same" if is_whole else weights)
        return child.Ending(-9 * ("callbacks" in arguments[-1]), said)

    monkeypatch.setattr(resume, "run_module", run_module)
    row = resume.check_resume(tmp_path, 0)
    assert (message in row.result, row.is_sound) == (True, False)


def test_a_kernel_that_fails_is_reported_and_xla_is_timed(tiny_model):
    model = tiny_model[0].clone(kernel=Kernel("cudnn"))
    _, kernel, update = timings._rows("update", model, runner.Options(32, None, None))
    assert (kernel.is_sound, update.is_sound) == (False, True)
    assert kernel.result.startswith("cuDNN; it does not run")


@pytest.mark.parametrize(
    ("chip", "layers", "tokens"), [("h100", 28, 16_384), ("l4", 28, 16_384), ("t4", 21, 4096)]
)
def test_the_model_and_the_pack_are_as_large_as_fit(monkeypatch, chip, layers, tokens):
    capacity = CHIPS[chip].gibibytes * 0.75 * 2**30
    monkeypatch.setattr(timings.runtime, "least_capacity", lambda _: capacity)
    monkeypatch.setattr(jax, "devices", lambda: [CHIPS[chip]])
    model = timings._model(None)
    assert (model.architecture.layers, timings._update_sizes(model, None)[0]) == (layers, tokens)


def test_an_earlier_table_is_kept(tmp_path, capsys):
    (table := tmp_path / "table.md").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        check.main([f"--output={table}"])
    assert ("exists" in capsys.readouterr().err, table.read_text()) == (True, "mine")
