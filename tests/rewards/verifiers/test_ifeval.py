import pytest

from jgrpo.rewards import verify
from jgrpo.rewards.verifiers.ifeval.kinds import INSTRUCTIONS

ENGLISH = "The weather is lovely today, and we are going for a walk in the hills."
GERMAN = "Das Wetter ist heute herrlich, und wir gehen in den Bergen spazieren."
AT_LEAST, FEWER = {"relation": "at least"}, {"relation": "less than"}

# Each case has an instruction's arguments, a response that obeys it, and some that do not.
CASES = {
    "keywords:existence": ({"keywords": ["c++", "Owl"]}, "An owl likes C++", "An owl likes C"),
    "keywords:frequency": ({"keyword": "no", "frequency": 2} | AT_LEAST, "No, no", "No, yes"),
    "keywords:forbidden_words": ({"forbidden_words": ["rock"]}, "A rocket", "A Rock."),
    "keywords:letter_frequency": (
        {"letter": "#", "let_frequency": 2, "let_relation": "less than"},
        "#one",
        "#one #two",
    ),
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH, "12"),
    "length_constraints:number_sentences": (
        {"num_sentences": 3} | FEWER,
        "Dr. Who paid 3.5 pounds, e.g. in coins... on the 3. day.\nWas it enough?",
        "Steps:\n1. Mix\n2. Bake",
        'One. "Two!" Three',
    ),
    "length_constraints:number_paragraphs": (
        {"num_paragraphs": 2},
        "a\n***\nb\n***",
        "a\n\nb",
        "a *** *** b",
    ),
    "length_constraints:number_words": (
        {"num_words": 3.0} | AT_LEAST,
        "a b, c",
        "a - b",
        "नमस्ते दुनिया",
    ),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'First.\n\n"Then, more."',
        "Then.\n\nMore.",
        "First.\n\nThen.\n\nMore.",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a] [b"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Hi\np. s. bye", "Oops. s."),
    "detectable_format:number_bullet_lists": (
        {"num_bullets": 2},
        "**Title**\n* a\n  - b",
        "* a\n* b\n* c",
    ),
    "detectable_format:constrained_response": ({}, "My answer is maybe.", "Maybe."),
    "detectable_format:number_highlighted_sections": (
        {"num_highlights": 2},
        "*a* **b**",
        "**a** * *",
    ),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1 a\nDay 2 b",
        "Day 1 a\nDay two",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', 'Here: {"a": 1}'),
    "detectable_format:title": ({}, "<<A poem>>", "<< >>", "<A poem>"),
    "combination:two_responses": ({}, "a\n******\nb", "a******a", "a******b******c"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "say hi. Hi", "So: Say hi."),
    "startend:end_checker": ({"end_phrase": "Any more?"}, '"Done. Any more?"', "Any more? No."),
    "startend:quotation": ({}, ' "a" ', '"a', '"'),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "GO to NASA",
        "Go to ANTI-WAR talks",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH, GERMAN.upper()),
    "change_case:english_lowercase": ({}, ENGLISH.lower(), ENGLISH, GERMAN.lower()),
    "punctuation:no_comma": ({}, "<think>a, b</think>a b", "a, b"),
}


def label(*instructions):
    names, arguments = map(list, zip(*instructions, strict=True))
    return {"instruction_id_list": names, "kwargs": arguments}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_instruction_passes_and_fails(name):
    arguments, good, *bad = CASES[name]
    scores = [verify("ifeval", text, label((name, arguments))) for text in (good, *bad, " ")]
    assert scores == [1] + [0] * (len(bad) + 1) and len(INSTRUCTIONS) == 25


def test_the_score_is_the_share_obeyed_in_open_instructs_form_too():
    names = ["punctuation:no_comma", "startend:quotation"]
    truth = str([{"instruction_id": names, "kwargs": [None, {"keyword": None}]}])
    assert verify("ifeval", "plain", truth) == 0.5


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (label(("count:lowercase", {})), "knows no instruction"),
        (label(("length_constraints:number_words", {"num_words": 3})), "relation"),
        (label(("length_constraints:number_words", {"num_words": 3, "relation": "near"})), "near"),
        (label(("keywords:existence", {"keywords": "owl"})), "keywords is 'owl'"),
        (label(("language:response_language", {"language": "German"})), "cannot be recognised"),
        ({"instruction_id_list": ["startend:quotation"], "kwargs": []}, "as many kwargs"),
    ],
)
def test_an_instruction_that_cannot_be_checked_is_an_error(truth, message):
    with pytest.raises(ValueError, match=message):
        verify("ifeval", "a", truth)
