"""Runs the quickstart for several seeds, prints a table of the results, and plots the curves."""

import argparse
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from measure import Measurement, measure

TRAIN = [sys.executable, "-m", "jgrpo.train", "--config=quickstart"]


def run(*flags: str) -> Measurement:
    """Runs the quickstart with an empty compile cache, as on a fresh machine."""
    with tempfile.TemporaryDirectory() as scratch:
        cache = str(Path(scratch) / "cache")
        return measure([*TRAIN, *flags], Path(scratch) / "run", JAX_COMPILATION_CACHE_DIR=cache)


def curve(run: Measurement, name: str) -> tuple[list[float], list[float]]:
    lines = [line for line in run.metrics if name in line]
    return [line["step"] for line in lines], [100 * line[name] for line in lines]


def plot(runs: dict[int, Measurement], path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for seed, result in runs.items():
        left.plot(*curve(result, "eval/accuracy"), marker="o", label=f"seed {seed}")
        right.plot(*curve(result, "reward/mean"))
    left.set(title="Held-out problems, greedy", xlabel="step", ylabel="correct, %", ylim=(0, 100))
    right.set(title="Training samples, temperature 1", xlabel="step")
    left.legend(frameon=False)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, default=Path("docs/quickstart.png"))
    arguments = parser.parse_args()

    runs = {seed: run(f"--config.seed={seed}") for seed in arguments.seeds}
    plot(runs, arguments.plot)
    (untrained,) = run("--config.num_steps=0", "--config.eval.max_new_tokens=128").metrics

    print("\n| Seed | Before | After | Gain, points | Wall time, s | Peak GiB |")
    print("|---|---|---|---|---|---|")
    for seed, result in runs.items():
        first, *_, last = curve(result, "eval/accuracy")[1]
        print(
            f"| {seed} | {first:.1f}% | {last:.1f}% | {last - first:.1f} "
            f"| {result.seconds:.0f} | {result.peak_gib:.1f} |"
        )
    print(f"\nUntrained, with 128 new tokens: {untrained['eval/accuracy']:.1%}")


if __name__ == "__main__":
    main()
