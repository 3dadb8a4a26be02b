import json
import re
import signal

import numpy as np
import pytest
import scipy.stats

from jgrpo import compare, report
from jgrpo.comparison import runner
from jgrpo.reporting import seeds
from tests import runs

VARIANTS = ["--variant=base", "--variant", "slow", "--config.optimizer.learning_rate=1e-5"]


@pytest.fixture
def trained(train, monkeypatch):
    """Trains in this process, where the programs are compiled. Returns the runs' names."""

    def in_process(comparison, variant, seed):
        names.append(name := f"{variant.name}-seed{seed}")
        if variant.name == "broken":
            return 2
        settings = (flag.removeprefix("--config.") for flag in variant.flags)
        own = [setting for setting in settings if not setting.startswith("reward.")]
        train(comparison.folder / name, *own, f"seed={seed}")
        return 0

    names = []
    monkeypatch.setattr(runner, "_train", in_process)
    return names


@pytest.mark.slow
def test_the_report_has_each_variants_mean_and_interval(flags, trained, tmp_path, capsys):
    shared = [*flags(tmp_path, "num_steps=6", "eval.every=3"), "--metric=reward/mean"]
    compare.main([*shared, *VARIANTS])
    assert trained[:3] == ["base-seed0", "slow-seed0", "base-seed1"] and len(trained) == 6
    base, slow = (
        [runs.outcome(tmp_path / f"{name}-seed{seed}")[0][-1]["reward/mean"] for seed in range(3)]
        for name in ("base", "slow")
    )
    test = scipy.stats.ttest_rel(slow, base)
    low, high = test.confidence_interval()
    gap = f"{(low + high) / 2:+.3g} +/- {(high - low) / 2:.3g}"
    out, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    verdict = "yes" if test.pvalue < 0.05 else "no"
    assert re.search(rf"slow +3 +{np.mean(slow):.3g} .* {re.escape(gap)} +{verdict} ", out)
    assert gap in page and 'alt="eval/accuracy by step and by time"' in page
    assert re.findall(r"<tr><td>([\w.]+)<td class=\"text\"", page) == ["optimizer.learning_rate"]

    trained.clear()
    compare.main([*shared, "--seeds=0,1,2,3", *VARIANTS])
    assert trained == ["base-seed3", "slow-seed3"]
    compare.main([*shared, "--config.num_steps=7", "--seeds=1", *VARIANTS[:1]])
    assert runs.outcome(tmp_path / "base-seed1")[0][-1]["step"] == 7
    capsys.readouterr()
    report.main([str(tmp_path), f"--output={tmp_path}/other.html"])
    assert re.search(r"base +1 +[\d.]+ +[\d.]+\n", capsys.readouterr().out)

    with pytest.raises(SystemExit, match="2"):
        compare.main([*shared, *VARIANTS, "--config.optimizer.learning_rate=1e-4"])
    assert "slow-seed0 was trained with optimizer.learning_rate=1e-05" in capsys.readouterr().err


def test_a_failure_stops_no_other_variant_and_can_be_mended(flags, trained, tmp_path, capsys):
    (path := tmp_path / "mine.py").write_text("def f(rewards): return rewards - rewards.mean()")
    shared = [*flags(tmp_path / "all", "num_steps=1", f"loss.advantages={path}:f"), "--seeds=4,5"]
    with pytest.raises(SystemExit, match="2"):
        compare.main([*shared, "--variant=broken", "--config.lora.rank=1", "--variant=base"])
    out, errors = capsys.readouterr()
    assert trained == ["broken-seed4", "base-seed4", "base-seed5"]
    assert "2 of the runs have not finished" in out and "above: broken-seed4" in errors
    path.write_text(f"{path.read_text()} + 1")
    compare.main([*shared, "--variant=base"])
    assert "mine.py has changed since base-seed4 ran" in capsys.readouterr().err


def test_what_would_make_the_runs_incomparable_is_named(flags, files, trained, tmp_path, capsys):
    (path := tmp_path / "rows.jsonl").write_text((files / "train.jsonl").read_text())
    settings = "num_steps=1", f"data.train={path}", "optimizer.schedule=linear"
    shared = [*flags(tmp_path / "all", *settings), "--seeds=0"]
    compare.main([*shared, *VARIANTS[:1]])
    assert "edited" not in capsys.readouterr().out
    path.write_text(path.read_text().replace("+", "a"))
    compare.main([*shared, *VARIANTS])
    assert "base-seed0 and slow-seed0 read different rows" in capsys.readouterr().out
    for change in "--config.num_steps=2", "--trainer=sft":
        with pytest.raises(SystemExit, match="2"):
            compare.main([*shared, change, *VARIANTS])
        assert "base-seed0 was trained with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "at least one --variant"),
        ("--variant=a --variant=b", "a and b have the same settings"),
        ("--variant=a --variant=A --config.lora.rank=1", "a name of its own"),
        ("--variant=../a", "a name of its own"),
        ("--variant=a --variant=b --config.lora.rnak=1", "variant b: unknown key"),
        ("--variant=a --config.seed=1", "use --seeds"),
        ("--variant=a --seeds=1", "go before the first --variant"),
        ("--seeds=1,1 --variant=a", "different whole numbers"),
        ("--variant=a --config.loss.kind=gone.py:f", "cannot read gone.py"),
    ],
)
def test_mistakes_show_before_any_run(flags, trained, tmp_path, capsys, given, message):
    with pytest.raises(SystemExit, match="2"):
        compare.main([*flags(tmp_path), *given.split()])
    assert message in capsys.readouterr().err and not trained


def test_curves_end_with_the_shortest_run():
    def run(seconds, values):
        lines = [{"step": i, "time/step": seconds, "x": x} for i, x in enumerate(values)]
        return [lines[0] | {"time/step": None}, *lines[1:]]

    both = [run(1.0, [0, None, 4, 6, 8]), run(4.0, [2, 4, 6])]
    steps, (mean, margin) = seeds.against_steps(both, "x")
    assert steps.tolist() == [0, 2] and mean.tolist() == [1, 5]
    assert margin == pytest.approx([12.706] * 2, rel=1e-4)  # Student's t for one degree of freedom.
    times, (mean, _) = seeds.against_time(both, "x")
    assert times[-1] == 4 and mean == pytest.approx((2 * times + 2 + times / 2) / 2)
    assert seeds.against_time(both, "y") is seeds.against_steps(both, "y") is None


@pytest.mark.slow
def test_an_interrupted_comparison_resumes(tiny_folder, files, fine_tune, tmp_path):
    folder, settings = tmp_path / "all", ("num_steps=300", f"data.eval={files}/other_chats.jsonl")
    settings += "eval.every=100", "reward.verifier_weight=0"
    arguments = runs.sft_flags(tiny_folder, folder, files / "chats.jsonl", *settings)
    arguments += "--trainer=sft", "--seeds=1", "--variant=only"
    with runs.launch(arguments, module="jgrpo.compare") as process:
        runs.read_until(process, "step 2/")
        process.send_signal(signal.SIGINT)
        status, output = runs.finish(process)
    assert status == 130 and "saved step" in output
    assert not json.loads((folder / "comparison.json").read_text())["runs"]["only-seed1"][
        "is_finished"
    ]
    status, output = runs.finish(runs.launch(arguments, module="jgrpo.compare"))
    assert status == 0 and "resuming after step" in output and "last eval/loss" in output
    fine_tune(tmp_path / "alone", *settings, "seed=1")
    assert runs.outcome(folder / "only-seed1") == runs.outcome(tmp_path / "alone")
