"""Tries settings on a course's tuning problems, and prints how soon each reaches the target."""

import argparse
import itertools
import math
import statistics
import tempfile
from pathlib import Path

import courses
import trainers
from courses import COURSES, Entry
from measure import Measurement


def steps_to(target: float, run: Measurement) -> float:
    """Interpolates between the last two evaluations. Infinite if the target was not reached."""
    (first, before), (last, after) = [
        (line["step"], line["eval/accuracy"]) for line in run.evaluations[-2:]
    ]
    if after < target:
        return math.inf
    return first + (last - first) * (target - before) / (after - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("course", choices=COURSES)
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    parser.add_argument("--prompts", type=int, nargs="+", required=True, help="in a step")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", type=int, help="train on only this many problems")
    parser.add_argument("--keys", nargs="*", default=[], help="more settings, as KEY=VALUE")
    arguments = parser.parse_args()

    course, table = COURSES[arguments.course], []
    grid = itertools.product(arguments.rates, arguments.prompts, arguments.seeds)
    with tempfile.TemporaryDirectory() as cache:
        for rate, prompts, seed in grid:
            entry = Entry(rate, prompts, tuple(arguments.keys))
            job = courses.job_for(course, entry, seed, is_tuning=True)
            job = job._replace(rows=job.rows[: arguments.rows])
            until = courses.finish_line(course, job, is_tuning=True)
            run = trainers.run_jgrpo(job, Path(cache), until, keys=entry.keys)
            steps = steps_to(course.tuning_target, run)
            seconds = steps * statistics.fmean(run.steady("time/step"))
            table.append(f"| {rate:g} | {prompts} | {seed} | {steps:.1f} | {seconds:.0f} |")
    print("\n| Rate | Prompts | Seed | Steps | Their seconds |", "|---" * 5 + "|", *table, sep="\n")


if __name__ == "__main__":
    main()
