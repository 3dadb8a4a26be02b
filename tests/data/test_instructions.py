import collections
import re

import pytest

from jgrpo.config.presets import PRESETS
from jgrpo.data.instructions import prompts
from jgrpo.data.instructions.constraints import KINDS
from jgrpo.rewards.verifiers.ifeval import guarded
from jgrpo.system import InputError

# It has no comma, and none of the words that a prompt may forbid.
FILLER = (
    "is what we shall discuss in the next hour and you can join us if it suits your plans for "
    "this afternoon or tonight"
)


def rows(role, size, seed=0):
    return [row.values for row in prompts.generate(role, seed=seed, size=size)]


def witness(row):
    """Builds a reply that meets all of a row's constraints, if any reply can."""
    asked = collections.ChainMap(*row["kwargs"])
    kinds = {name.partition(":")[2] for name in row["instruction_id_list"]}
    topic = next(
        x
        for x in reversed(row["topic"].split())
        if x not in asked.get("forbidden_words", ()) and x != "the"
    )
    marks = ["[name]"] * asked.get("num_placeholders", 0) + ["*x*"] * asked.get("num_highlights", 0)
    comma = "" if "no_comma" in kinds else ","
    lines = [
        asked.get("prompt_to_repeat"),
        "title" in kinds and "<<Notes>>",
        " ".join([f"So{comma}", topic, FILLER, *asked.get("keywords", ()), *marks]),
        *(f"- {x}" for x in "abcd"[: asked.get("num_bullets", 0)]),
        asked.get("postscript_marker"),
        asked.get("end_phrase"),
    ]
    text = "\n".join(filter(None, lines))
    text = text.lower() if "english_lowercase" in kinds else text
    text = text.upper() if "english_capital" in kinds else text
    return f'"{text}"' if "quotation" in kinds else text


@pytest.mark.parametrize("role", ["train", "eval"])
def test_every_prompt_has_a_reply_with_the_full_reward(role):
    generated = rows(role, 3000)
    assert [r for r in generated if guarded.score(witness(r), guarded.read_task(r)) < 1] == []
    assert {len(row["kwargs"]) for row in generated} == {1, 2, 3}
    assert {name for row in generated for name in row["instruction_id_list"]} == set(KINDS)
    assert not re.search(r"[{|}]", "".join(row["prompt"] for row in generated))


def test_a_prompt_states_the_arguments_that_are_checked():
    for row in rows("train", 1000) + rows("eval", 1000):
        for value in collections.ChainMap(*row["kwargs"]).values():
            for x in value if isinstance(value, list) else [value]:
                forms = [str(x), {2: "two", 3: "three", 4: "four"}.get(x, str(x))]
                assert any(form.lower() in row["prompt"].lower() for form in forms), row


def test_held_out_prompts_share_no_sentence_and_no_topic_with_training():
    def sentences(role):
        text = "\n".join(row["prompt"].lower() for row in rows(role, 3000))
        return set(re.split(r"(?<=[a-z]{2}[.?!]) |\n+", text))

    assert not sentences("train") & sentences("eval")
    stock = prompts._table("requests")
    assert not stock["train"]["topics"].keys() & stock["eval"]["topics"].keys()


def test_the_seed_decides_the_prompts():
    assert rows("train", 20) == rows("train", 40)[:20] != rows("train", 20, seed=1)


def test_the_preset_trains_with_guards_and_evaluates_without(loader):
    preset = PRESETS["instructions"]
    train, held_out = loader(
        preset["data.train"] + ",size=30", eval=preset["data.eval"]
    ).load_both()
    assert (len(train), len(held_out)) == (30, 256)
    assert {problem.checks[0].verifier for problem in held_out} == {"ifeval"}
    for problem, row in zip(train, rows("train", 30), strict=True):
        assert problem.checks == (("ifeval_guarded", row),)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("generated:sums", "only generated:instructions"),
        ("generated:instructions:size=0", "size 1 to 1,000,000"),
        ("generated:instructions:size=2000000", "size 1 to 1,000,000"),
        ("generated:instructions:seed=x", "whole numbers"),
        ("generated:instructions:split=test", "no option 'split'"),
    ],
)
def test_a_wrong_source_is_refused(load, source, message):
    with pytest.raises(InputError, match=message):
        load(source)
