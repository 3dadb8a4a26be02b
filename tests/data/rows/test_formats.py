import csv
import json

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest

from jgrpo.rewards import verify
from jgrpo.system import InputError

CHAT = [{"role": "user", "content": "1+2"}]
REPLY = {"role": "assistant", "content": "It is 3"}
THREE = [("gsm8k", "3")]
# Each case is (row, (expected format, prompt, checks)).
FORMATS = {
    "open-instruct": (
        {"messages": [*CHAT, REPLY], "ground_truth": "3", "dataset": "GSM8K", "tools": ["python"]},
        ("open-instruct", CHAT, THREE),
    ),
    "open-instruct with two verifiers": (
        {"messages": CHAT, "ground_truth": ["3", "three"], "dataset": ["gsm8k", "exact_match"]},
        ("open-instruct", CHAT, [*THREE, ("exact_match", "three")]),
    ),
    "open-instruct with a list of one": (
        {"messages": CHAT, "ground_truth": ["3"], "dataset": "gsm8k"},
        ("open-instruct", CHAT, THREE),
    ),
    "no answer but a solution": (
        {"problem": "1+2", "answer": None, "solution": r"It is $\boxed 3$."},
        ("columns", "1+2", THREE),
    ),
    "TRL text": ({"prompt": "1+2", "answer": "3"}, ("TRL", "1+2", THREE)),
    "TRL chat": ({"prompt": CHAT, "solution": "three"}, ("TRL", CHAT, [("short_answer", "three")])),
    "verl": (
        {
            "prompt": CHAT,
            "reward_model": {"style": "rule", "ground_truth": "3"},
            "data_source": "openai/gsm8k",
        },
        ("verl", CHAT, THREE),
    ),
    "GSM8K": ({"question": "1+2", "answer": "1+2=<<1+2=3>>3\n#### 3"}, ("GSM8K", "1+2", THREE)),
    "MATH": (
        {"problem": "1+2", "solution": r"Not \boxed{1}, but $\boxed{\frac{6}{2}}$."},
        ("problem and solution", "1+2", [("math", r"\frac{6}{2}")]),
    ),
}


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_in_each_kind_of_file(load, write, tmp_path, name, file):
    row, (kind, prompt, checks) = FORMATS[name]
    write("a.jsonl", [row])
    pyarrow.parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as table:
        csv.writer(table).writerows([row.keys(), row.values()])
    (problem,) = problems = load(file)
    assert (problem.prompt, list(problem.checks)) == (prompt, checks)
    assert list(problem.columns) == list(row)[1:]
    assert problem.source == row.get("data_source", "a")
    assert load("a.jsonl:name=mine")[0].source == "mine"
    assert [line.split(" (")[0] for line in problems.parts[0].store.report.formats.counts] == [kind]


def test_columns_by_name(load, write):
    row = {"prompt": "unused", "Task": "1+2", "info": {"result": 3}, "other": 4}
    name = write("a.jsonl", [row])
    keys = {"prompt_column": "task", "answer_column": "info.result"}
    first, second = load(f"{name} + {name}:answer_column=other", **keys)
    assert (first.prompt, first.answer, second.answer) == ("1+2", 3, 4)
    assert first.columns == {"prompt": "unused", "info": {"result": 3}, "other": 4}
    with pytest.raises(InputError, match="line 1: there is no column 'label' among"):
        load(name, answer_column="label")


def test_messages_are_tidied(load):
    parts = [{"type": "text", "text": "1+"}, {"type": "text", "text": "2"}]
    row = {"prompt": [{"role": "User ", "content": parts, "name": None}], "answer": 3, "images": []}
    assert load([row])[0].prompt == CHAT


def test_rows_that_went_through_pandas_or_datasets(load, tmp_path):
    chat = [{"role": "system", "content": "c" * 80}, *CHAT]
    dataset = datasets.Dataset.from_list([{"prompt": chat, "answer": ["3"]}])
    rows = [row | {"image": float("nan")} for row in dataset.to_pandas().to_dict("records")]
    assert [(p.prompt, list(p.checks)) for p in load(rows)] == [(chat, THREE)]
    dataset.to_csv(tmp_path / "a.csv")
    (problem,) = problems = load("a.csv")
    assert problem.prompt == chat
    assert verify(problem.checks[0].verifier, "3", problem.checks[0].ground_truth) == 1
    assert problems.parts[0].store.report.warnings() == []
    problems = load("a.csv", verifier="exact_match")
    assert "written as a list" in problems.parts[0].store.report.warnings()[0]
    dataset.to_pandas().to_json(tmp_path / "a.json")
    with pytest.raises(InputError, match="orient='records'"):
        load("a.json")


@pytest.mark.parametrize(
    ("solution", "note"),
    [(r"\boxed{1}, so \boxed{2}", "several boxes"), ("So it must be 2", "whole")],
)
def test_a_doubtful_solution_is_reported(load, solution, note):
    problems = load([{"problem": "a", "solution": solution}])
    assert note in problems.parts[0].store.report.warnings()[0]


HALVES = ["0.5", r"\frac{1}{2}"]


@pytest.mark.parametrize("file", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"answer": HALVES},
        {"ground_truth": HALVES, "dataset": "MATH"},
        {"ground_truth": HALVES, "dataset": ["math"]},
        {"ground_truth": [HALVES], "dataset": ["math"]},
    ],
)
def test_any_entry_of_a_list_is_right(load, write, tmp_path, row, file):
    write("a.jsonl", [row := {"messages": CHAT} | row])
    with (tmp_path / "a.csv").open("w") as table:
        csv.writer(table).writerows([row.keys(), row.values()])
    (problem,) = problems = load(file)
    ((name, truth),) = problem.checks
    assert [verify(name, rf"\boxed{{{text}}}", truth) for text in (*HALVES, "2")] == [1, 1, 0]
    assert "any one entry is right" in problems.parts[0].store.report.warnings()[0]


def test_numbers_that_are_right_in_any_order_are_reported(load):
    (note,) = load([{"prompt": "Sort", "answer": "1, 2, 3"}]).parts[0].store.report.warnings()
    assert "right in any order" in note


def test_who_chooses_the_verifier(load, write):
    rows = [
        {"prompt": "a", "answer": 3, "dataset": "my own"},
        {"prompt": "a", "answer": "007"},
        {"prompt": "a", "answer": "3", "data_source": "openai/gsm8k"},
        {"prompt": "a", "ground_truth": "3", "dataset": "gsm8k"},
    ]
    name = write("a.jsonl", rows)

    def chosen(source, **keys):
        return "".join(problem.checks[0].verifier[0] for problem in load(source, **keys))

    assert chosen(name) == "gsgg"
    assert chosen(name, verifier="exact_match") == "eegg"
    assert chosen(f"{name}:verifier=exact_match", verifier="gsm8k") == "eeee"
    assert chosen(name, verifier="gsm8k") == "gggg"
    with pytest.raises(InputError, match=r"index 0: .*needs a number"):
        load([{"prompt": "a", "answer": "three"}], verifier="gsm8k")


def test_a_reward_function_needs_no_answer_and_no_known_verifier(load):
    rows = [{"prompt": "a"}, {"messages": CHAT, "ground_truth": {}, "dataset": "unheard of"}]
    assert [problem.checks for problem in load(rows, function="f.py:f")] == [(), ()]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, r"none of the columns \['text'\].*data.prompt_column"),
        ({"question": "a", "problem": "b"}, "set data.prompt_column to one"),
        ({"prompt": "a", "Prompt": "b"}, "two columns are named 'prompt'"),
        ({"prompt": " "}, "is empty"),
        ({"prompt": 5}, "must be text or a list of messages"),
        ({"prompt": ["a"]}, "needs text in 'role' and 'content'"),
        ({"prompt": "[{'role': 'user'"}, "starts like a list of messages"),
        ({"prompt": [{"role": "human", "content": "4"}]}, "role 'human' is not one of"),
        ({"messages": [*CHAT, REPLY, REPLY]}, "two turns of the assistant's"),
        ({"messages": [REPLY]}, "no text from the user"),
        ({"prompt": "a", "images": ["a.png"]}, "'images' holds images"),
        ({"prompt": "a", "scan": {"bytes": b"", "path": None}}, "'scan' holds images"),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'.*images"),
        ({"prompt": "a"}, "no answer"),
        ({"prompt": "a", "answer": float("nan")}, "needs text"),
        ({"prompt": "a", "reward_model": {"style": "model"}}, "no answer"),
        ({"messages": CHAT, "ground_truth": "3", "dataset": "gsm9k"}, "no verifier 'gsm9k'"),
        ({"messages": CHAT, "ground_truth": "3", "dataset": ["gsm8k"] * 2}, "2 verifiers and"),
        ({"prompt": "a", "answer": 1, "f": lambda: 0}, "cannot be pickled"),
        ({"prompt": "a", 1: 1}, "name must be text"),
        ("a", "expected a dict"),
    ],
)
def test_a_bad_row_is_named(load, row, message):
    with pytest.raises(InputError, match=f"^rows, index 1: .*{message}"):
        load([{"prompt": "a", "answer": 1}, row])


TESTS = ["assert f('\\\\boxed{1}')", "assert f(2)"]
QUOTE = {"instruction_id_list": ["startend:quotation"], "kwargs": [{}]}


@pytest.mark.parametrize(
    ("row", "check"),
    [
        ({"dataset": "code", "ground_truth": TESTS}, ("code", TESTS)),
        ({"dataset": "code", "ground_truth": json.dumps(TESTS)}, ("code", json.dumps(TESTS))),
        ({"dataset": ["code"], "ground_truth": [TESTS]}, ("code", TESTS)),
        ({"dataset": "Old", "ground_truth": r"So \boxed{x}"}, ("math", "x")),
        ({"dataset": "general-quality", "ground_truth": None}, ("general-quality", None)),
        ({"data_source": "lighteval/MATH", "answer": "x"}, ("math", "x")),
        (QUOTE, ("ifeval", QUOTE)),
    ],
)
def test_each_verifier_gets_its_kind_of_answer(load, row, check):
    (problem,) = load([{"messages": CHAT} | row], remap="old=math")
    assert problem.checks == (check,)


@pytest.mark.parametrize("keys", [{"verifier": "maths"}, {"remap": "math=maths"}])
def test_an_unknown_verifier_fails_even_if_no_row_has_it(load, keys):
    with pytest.raises(InputError, match="no verifier 'maths'"):
        load([{"messages": CHAT, "ground_truth": "3", "dataset": "gsm8k"}], **keys)
