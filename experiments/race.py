"""Races TRL and jgrpo to a held-out accuracy, each from a cold start, and plots the runs."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import courses
import trainers
from courses import COURSES, Course, Entry
from matplotlib.figure import Figure
from measure import Measurement

from jgrpo.config import preset

# Chosen with `tune.py`: for jgrpo by the seconds, and for TRL by the responses, which set its time.
_FAST = Entry(preset("fast").optimizer.learning_rate, preset("fast").rollout.prompts_per_step)
_JGRPO = {"jgrpo": _FAST, "jgrpo, untuned": Entry(2e-5, 16)}
ENTRIES = {"sums": {"TRL": Entry(1e-5, 8), **_JGRPO}, "lists": {"TRL": Entry(2e-5, 8), **_JGRPO}}

Runs = dict[str, list[Measurement]]  # Each entry's runs, one for each seed.


def run(course: Course, name: str, entry: Entry, seed: int, trl: Path) -> Measurement:
    job = courses.job_for(course, entry, seed)
    until = courses.finish_line(course, job)
    with tempfile.TemporaryDirectory() as cache:
        if name == "TRL":
            return trainers.run_peer(name, trl, job, Path(cache), until)
        return trainers.run_jgrpo(job, Path(cache), until, keys=entry.keys)


def report(course: Course, runs: Runs) -> None:
    """Prints each seed's time to the target. A run that missed it shows its whole time, and >.

    Trainers are compared by their medians, which one stalled seed does not sway.
    """
    print("\n| Trainer | Steps | Seconds | Of TRL's | To step 1 | A step | An evaluation |")
    print("|---" * 7 + "|")
    baseline = statistics.median(own.evaluations[-1]["time/wall"] for own in runs["TRL"])
    for name, seeds in runs.items():
        ends = [own.evaluations[-1] for own in seeds]
        times = [
            ">" * (end["eval/accuracy"] < course.target) + f"{end['time/wall']:.0f}" for end in ends
        ]
        ratio = statistics.median(end["time/wall"] for end in ends) / baseline
        start = statistics.fmean(own.metrics[1]["time/wall"] for own in seeds)
        step = statistics.fmean(x for own in seeds for x in own.steady("time/step"))
        evaluation = statistics.fmean(end["time/eval"] for end in ends)
        print(
            f"| {name} | {', '.join(str(end['step']) for end in ends)} | {', '.join(times)} "
            f"| {ratio:.2f} | {start:.0f} | {step:.1f} | {evaluation:.0f} |"
        )


def plot(results: dict[str, Runs], path: Path) -> None:
    figure = Figure(figsize=(4 * len(results), 3), layout="constrained")
    (panels,) = figure.subplots(1, len(results), sharey=True, squeeze=False)
    for axes, (title, runs) in zip(panels, results.items(), strict=True):
        for number, (name, seeds) in enumerate(runs.items()):
            for own in seeds:
                points = [(e["time/wall"] / 60, 100 * e["eval/accuracy"]) for e in own.evaluations]
                (line,) = axes.plot(*zip(*points, strict=True), f"C{number}.-")
            line.set_label(name)
        axes.axhline(100 * COURSES[title].target, color="grey", linestyle=":")
        axes.set(title=title, xlabel="minutes from the start", xlim=0, ylim=(0, 100))
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="held-out problems right, %")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--courses", nargs="+", choices=COURSES, default=COURSES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--venvs", type=Path, default=Path(), help="where TRL is installed")
    parser.add_argument(
        "--results", type=Path, default=Path("runs/race"), help="runs saved here are not repeated"
    )
    parser.add_argument("--plot", type=Path, default=Path("docs/race.png"))
    arguments = parser.parse_args()

    trl = trainers.install("TRL", arguments.venvs)
    arguments.results.mkdir(parents=True, exist_ok=True)
    results = {title: {name: [] for name in ENTRIES[title]} for title in arguments.courses}
    for title, runs in results.items():
        for seed in arguments.seeds:  # The trainers take turns, so a slow spell hits them alike.
            for name, entry in ENTRIES[title].items():
                saved = arguments.results / f"{title} {name} {entry} {seed}.json"
                if not saved.exists():
                    saved.write_text(json.dumps(run(COURSES[title], name, entry, seed, trl)))
                runs[name].append(Measurement(*json.loads(saved.read_text())))
    for title, runs in results.items():
        report(COURSES[title], runs)
    plot(results, arguments.plot)


if __name__ == "__main__":
    main()
