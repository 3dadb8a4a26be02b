import itertools

import pytest

from jgrpo.config.schema import DataConfig
from jgrpo.data.problem import Problem
from jgrpo.data.prompts import prompt_iterator, read_problems, tokenize
from jgrpo.errors import InputError

SMALL_TASK = "gym:chain_sum:min_terms=2,max_terms=2,min_digits=1,max_digits=1"  # 200 problems.


def test_gym_problems_are_held_out_by_their_text():
    config = DataConfig(train=f"{SMALL_TASK},size=500", eval=f"{SMALL_TASK},size=100")
    train, held_out = read_problems(config)
    texts = {problem.prompt for problem in held_out}
    assert (len(train), len(held_out), len(texts)) == (500, 100, 100)
    assert not texts & {problem.prompt for problem in train}
    assert read_problems(config) == (train, held_out)


@pytest.mark.parametrize(
    ("train", "held_out", "message"),
    [
        ("gym:chain_summ", "", "did you mean chain_sum"),
        ("gym:chain_sum:terms=2", "", "no option 'terms'; it has min_terms"),
        ("gym:chain_sum:2", "", "name=value"),
        ("gym:chain_sum:size=many", "", "whole numbers"),
        ("gym:chain_sum:min_terms=9,max_terms=2", "", "max_terms must be >= min_terms"),
        (SMALL_TASK, f"{SMALL_TASK},size=201", "only 200 distinct"),
        (SMALL_TASK, f"{SMALL_TASK},size=200", "only 0 not held-out"),
    ],
)
def test_bad_tasks(train, held_out, message):
    with pytest.raises(InputError, match=message):
        read_problems(DataConfig(train=train, eval=held_out))


def test_files_that_overlap_are_reported(tmp_path, caplog):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')
    read_problems(DataConfig(train=str(tmp_path / "rows.jsonl"), eval=str(tmp_path / "rows.jsonl")))
    assert "1 prompts of data.eval are in data.train" in caplog.text


def test_long_prompts_are_dropped_and_counted(caplog):
    def encode(prompt, system_prompt):
        return list(prompt.encode())

    problems = [Problem("a" * size, {}, f"row {size}") for size in (2, 3, 4)]
    kept = tokenize(problems, encode, DataConfig(max_prompt_tokens=3))
    assert [len(problem.tokens) for problem in kept] == [2, 3]
    assert "1 of 3 prompts" in caplog.text
    assert "row 4" in caplog.text
    with pytest.raises(InputError, match="3 of 3 prompts"):
        tokenize(problems, encode, DataConfig(max_prompt_tokens=1))


def test_each_epoch_has_its_own_seeded_order():
    order = list(prompt_iterator(range(20), seed=0, epochs=2))
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]
    assert list(itertools.islice(prompt_iterator(range(20), seed=0, epochs=None), 40)) == order
    assert list(prompt_iterator(range(20), seed=1, epochs=2)) != order
