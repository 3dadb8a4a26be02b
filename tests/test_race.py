"""The tasks that trainers race on: their rewards, and which problems each run may see."""

import importlib
from pathlib import Path

import pytest

from jgrpo.config import preset
from jgrpo.config.flags import parse_flags
from jgrpo.config.idle import idle_settings
from jgrpo.config.keys import flatten

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.fixture
def experiment(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    return importlib.import_module


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("41", (1, 1)),
        ("The largest number is 41.\n", (1, 1)),
        ("The largest number is 17.", (1, 0)),
        ("41 is the largest, since", (0, 1)),
        ("41, 17", (0, 1)),
        ("17, 41", (0, 0)),
        ("414", (0, 0)),
        ("", (0, 0)),
    ],
)
def test_format_and_correctness_are_scored_apart(experiment, text, scores):
    lists = experiment("lists")
    row = {"completions": [[{"content": text}]], "numbers": [[17, 41, 23]], "answer": ["41"]}
    assert (*lists.well_formed(**row), *lists.correct(**row)) == scores


def test_tuning_never_sees_the_problems_of_the_race(experiment):
    courses = experiment("courses")
    course = courses.COURSES["lists"]
    # Every seed draws from the same few problems, so only the split can keep them apart.
    rows = course.problems(0)[0]
    course = course._replace(problems=lambda seed: (rows[:600], rows[bool(seed) * 100 :][:256]))
    race, tuning = (
        courses.job_for(course, courses.Entry(1e-5, 8), 0, is_tuning=own) for own in (False, True)
    )
    assert (len(race.held_out), len(tuning.held_out)) == (256, 100)
    assert not any(row in race.held_out for row in race.rows + tuning.rows + tuning.held_out)
    assert tuning.rows and not any(row in tuning.held_out for row in tuning.rows)


def test_the_list_task_is_a_config_whose_settings_all_act():
    config, _ = parse_flags([f"--config={EXPERIMENTS}/lists.py", "--workdir=x"])
    assert len(config.reward.functions) == 2 and not idle_settings(config)


def test_the_fast_preset_keeps_the_objective_and_the_quickstart_has_its_settings():
    base, fast, quickstart = (flatten(preset(name)) for name in ("base", "fast", "quickstart"))
    changed = {key: value for key, value in fast.items() if value != base[key]}
    assert list(changed) == ["optimizer.learning_rate"]
    assert changed.items() <= quickstart.items()
