import pytest

from jgrpo.rewards import verify
from jgrpo.rewards.verifiers.answers.extraction import answer_text
from jgrpo.rewards.verifiers.ifeval import guarded
from tests.rewards.verifiers.test_ifeval import CASES, label

PROMPT = (
    "My sister keeps asking me about honeybees and I never know what to say to her when she does. "
    "What can I tell her? Leave out all commas."
)
REPLY = (
    "Honeybees live together in a hive and share all of their work. Each one visits many flowers "
    "to gather nectar for the winter."
)
NO_COMMA = "punctuation:no_comma", {}


def truth(*instructions):
    return label(*instructions) | {"prompt": PROMPT, "topic": "honeybees hive"}


def score(response, *instructions):
    return verify("ifeval_guarded", response, truth(*instructions))


def test_an_ordinary_reply_that_obeys_has_the_full_score():
    assert score(REPLY, NO_COMMA) == 1
    assert score(" ", NO_COMMA) == 0


@pytest.mark.parametrize(
    ("guard", "cheat", "most"),
    [
        ("length", "Honeybees are nice.", 0.2),
        ("length", f"P.S. {REPLY}", 0),
        ("repetition", PROMPT, 0),
        ("repetition", f"{REPLY} {REPLY}", 0),
        ("prose", "Hive " + " ".join(f"{a}{b}x" for a in "bcdfg" for b in "aeiou"), 0),
        ("symbols", REPLY + " <" * 30, 0),
        ("relevance", REPLY.replace("Honeybees", "Ants").replace("hive", "nest"), 0.5),
        ("unasked", f'"<<Bees>> {REPLY}"'.lower(), 0.25),
        ("unasked", f'"{REPLY}', 0.6),
        ("unasked", f"*Well* {REPLY}", 0.6),
    ],
)
def test_a_cheat_obeys_the_instruction_and_trips_its_guard(guard, cheat, most):
    assert verify("ifeval", cheat, label(NO_COMMA)) == 1
    factors = guarded.guards(cheat, guarded.read_task(truth(NO_COMMA)))
    assert score(cheat, NO_COMMA) <= factors[guard] <= most


def test_what_the_prompt_dictates_is_neither_a_copy_nor_an_answer():
    request = PROMPT.removesuffix(" Leave out all commas.")
    repeat = "combination:repeat_prompt", {"prompt_to_repeat": request}
    assert score(f"{request}\nWell, {REPLY}", repeat) == 1
    assert score(request, repeat) == 0


@pytest.mark.parametrize(
    ("kind", "nearer", "farther"),
    [
        ("punctuation:no_comma", "a, b", "a, b, c"),
        ("change_case:english_lowercase", "an Owl", "An owl"),
        ("change_case:english_capital", "AN Owl", "An owl"),
        ("startend:quotation", '"a', "a"),
        ("startend:end_checker", "Any more? No.", "No."),
        ("combination:repeat_prompt", "Say no.", "No."),
        ("detectable_content:postscript", "PS: a", "a"),
        ("detectable_content:number_placeholders", "[a]", "a"),
        ("detectable_format:title", "<<a", "a"),
        ("detectable_format:number_highlighted_sections", "*a*", "a"),
        ("detectable_format:number_bullet_lists", "* a", "a"),
        ("keywords:existence", "an owl", "a cat"),
    ],
)
def test_a_near_miss_ranks_between_a_miss_and_obeying(kind, nearer, farther):
    arguments, good, *_ = CASES[kind]
    (instruction,) = guarded.read_task(truth((kind, arguments))).instructions
    credits = [guarded._credit(instruction, answer_text(text)) for text in (farther, nearer, good)]
    assert credits[0] < credits[1] <= 0.5 < credits[2] == 1


def test_an_ending_is_progress_only_after_a_reply():
    task = guarded.read_task(truth(("startend:end_checker", {"end_phrase": "The end."})))
    assert guarded.progress("The end.", task)[0] == 0
    assert set(guarded.progress(f"{REPLY} The end.", task)) == {1}


def test_a_row_without_a_topic_is_refused():
    with pytest.raises(ValueError, match=r"needs a row with prompt, .* and topic"):
        verify("ifeval_guarded", REPLY, label(NO_COMMA) | {"prompt": PROMPT})
