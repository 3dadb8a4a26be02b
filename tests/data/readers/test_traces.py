import pytest

from jgrpo.system import InputError


def trace(prompt, response, reward, step=1, **more):
    fields = {"prompt": prompt, "response": response, "reward": reward, "step": step}
    return fields | {"finish_reason": "stop", "ground_truth": "7"} | more


@pytest.fixture
def best(load, write):
    write(
        "run [1]/traces/run_rollouts_000000.jsonl",
        [
            trace("a", "early", 1),
            trace("a", "half", 0.5),
            trace("a", "cut", 1, finish_reason="length"),
            trace("b", "wrong", 0),
            trace("b", "unscored", None),
            trace("b", "tool", 1, request_info={"calls": [{"name": "f"}]}),
            trace("c", "", 1),
        ],
    )
    later = [trace("a", "late", 1, 2), trace("a", "late", 1, 2), trace("c", "half", 0.5, 2)]
    write("run [1]/traces/run_rollouts_000001.jsonl", later)
    return lambda options="": load(f"traces:run [1]{options}")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ["a late"]),
        (":per_prompt=5", ["a late", "a early"]),
        (":min_reward=0.5,per_prompt=2", ["a late", "a early", "c half"]),
        (":min_reward=-1", ["a late", "b wrong", "c half"]),
    ],
)
def test_each_prompts_best_responses_are_rows(best, options, expected):
    problems = best(options)
    assert [f"{p.prompt} {p.columns['completion']}" for p in problems] == expected
    report = problems.parts[0].store.report
    assert report.read == 10 == len(problems) + report.dropped.counts.total()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (":per_prompt=0", "per_prompt a whole one"),
        (":min_reward=high", "must be a number"),
        (":min_reward=2", r"no rows to use: .*below min_reward \(2\): 9"),
        (":prompt_column=x", "columns are fixed"),
        ("/elsewhere", "name the workdir of a GRPO run"),
    ],
)
def test_mistakes(best, options, message):
    with pytest.raises(InputError, match=message):
        best(options)
