"""The tasks on which trainers race to a held-out accuracy, and how each trainer is run on them."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import lists
import trainers
import workload
from measure import Until
from peer import Job

from jgrpo.config import preset
from jgrpo.data import load_problems

Rows = list[dict[str, Any]]
_OTHER_SEED = 5 * 10**8
_TUNING_PROBLEMS = 128


class Course(NamedTuple):
    problems: Callable[[int], tuple[Rows, Rows]]  # From a seed: training and held-out rows.
    rewards: dict[str, float]  # The weight of each `module:function` of this folder.
    new_tokens: int
    schedule: str
    target: float  # The greedy held-out accuracy that ends a run.
    tuning_target: float  # The same on the tuning problems, which may be harder.
    budget: int  # The most responses that a run may sample.
    eval_every: int  # In responses, so that all batch sizes are evaluated equally often.


class Entry(NamedTuple):
    """A trainer's settings."""

    learning_rate: float
    prompts: int  # In a step.
    keys: tuple[str, ...] = ()  # More of jgrpo's settings, as KEY=VALUE.

    @property
    def responses(self) -> int:
        return self.prompts * workload.GROUP_SIZE


def _sums(seed: int) -> tuple[Rows, Rows]:
    def rows(source: str, first: int) -> Rows:
        return [
            {"prompt": [{"role": "user", "content": own.question}], "answer": str(own.answer)}
            for own in load_problems(f"{source},seed={first + seed}", workload.MODEL)
        ]

    data = preset("quickstart").data
    held_out = {json.dumps(row): row for row in rows(data.eval.replace("=256", "=400"), 10**9)}
    return rows(data.train, 0), list(held_out.values())[:256]


def _lists(seed: int) -> tuple[Rows, Rows]:
    return lists.problems(2000, seed), lists.problems(256, seed + 1)


_LIST_REWARDS = {"lists:correct": 1.0, "lists:well_formed": lists.FORMAT_WEIGHT}
COURSES = {
    "sums": Course(_sums, {"workload:last_number": 1.0}, 20, "linear", 0.5, 0.45, 1536, 256),
    "lists": Course(_lists, _LIST_REWARDS, 10, "constant", 0.75, 0.75, 4096, 512),
}


@functools.cache
def _split(problems: Callable[[int], tuple[Rows, Rows]], is_tuning: bool) -> tuple[Rows, Rows]:
    """No run trains on its held-out rows, and tuning never sees those of the race."""
    train, held_out = problems(0)
    if is_tuning:
        train, others = ([r for r in rows if r not in held_out] for rows in problems(_OTHER_SEED))
        held_out = others[:_TUNING_PROBLEMS]
    return [row for row in train if row not in held_out], held_out


def job_for(course: Course, entry: Entry, seed: int, *, is_tuning: bool = False) -> Job:
    train, held_out = _split(course.problems, is_tuning)
    return Job(
        train,
        course.budget // entry.responses,
        entry.prompts,
        course.new_tokens,
        trainers.product_dtype(),
        rewards=course.rewards,
        microbatch=16,
        learning_rate=entry.learning_rate,
        schedule=course.schedule,
        seed=seed,
        held_out=held_out,
        eval_every=course.eval_every // entry.responses,
    )


def finish_line(course: Course, job: Job, *, is_tuning: bool = False) -> Until:
    """A run ends at the target. To save time, a tuning run also ends at half of the budget."""
    target = course.tuning_target if is_tuning else course.target
    last = job.steps // 2 if is_tuning else job.steps
    return lambda lines: any(
        line.get("eval/accuracy", 0) >= target or line["step"] == last for line in lines
    )
