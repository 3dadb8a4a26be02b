import subprocess
import sys

import pytest
import reasoning_gym

from jgrpo.rewards import verify
from jgrpo.rewards.verifiers import table
from jgrpo.rewards.verifiers.answers import extraction


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("42 + 69 = 111.", "111", 1),
        ("111, or else 112", "111", 0),
        ("It is -12", "12", 0),
        ("It is \N{MINUS SIGN}12", -12, 1),
        ("3-12", "12", 1),
        ("-$5", "-5", 1),
        (r"\boxed{1{,}000}", "$1,000", 1),
        ("1,000.0 dollars", 1000, 1),
        ("1,2,3", "3", 1),
        (".5", 0.5, 1),
        ("0.00001", 1e-5, 1),
        ("18", "9 * 2 = 18\n#### 18", 1),
        ("42", "4.2E+01", 1),
        ("42", "$42$", 1),
        ("", "0", 0),
        (r"\boxed{1\,000}", 1000, 1),
        (r"\frac{1}{2}", 2, 0),
        ("<answer>18</answer> for 2 days", 18, 1),
        pytest.param("9" * 10_000, "9", 0, id="huge"),
    ],
)
def test_gsm8k_compares_the_last_number_by_value(response, answer, score):
    assert verify("gsm8k", response, answer) == score


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (" New  YORK.\n", "new york", 1),
        ("<answer>no</answer> <answer>yes</answer>", "Yes", 1),
        ("yes and no", "yes", 0),
        ("7", "007", 0),
        (r"\fbox{x+1}", "$x+1$", 1),
        ("O'Neil - Jr", "O\u2019Neil \u2013 Jr", 1),
        (r"So \boxed{1}, no: $\boxed{\{\frac{1}{2}\}}$.", r"\{\frac{1}{2}\}", 1),
        (r"\boxed{yes", "yes", 0),
    ],
)
def test_exact_match(response, answer, score):
    assert verify("exact_match", response, answer) == score


@pytest.mark.parametrize(
    ("name", "response", "answer", "score"),
    [
        ("math", r"So it is $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        ("math", r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        ("math", r"<think>\boxed{2}</think><answer>\sqrt{8}</answer>", r"2\sqrt{2}", 1),
        ("math", r"<think>\boxed{2}</think>I cannot say.", "2", 0),
        ("math", r"\boxed{[1, 2)}", "(1, 2)", 0),
        ("math", "The answer is 0.00001", 1e-5, 1),
        ("math", "The answer is 0", 1e-5, 0),
        ("math", r"\boxed{\frac{", "1", 0),
        ("flan", "Hm. The answer is: The Eiffel tower!", "Eiffel Tower", 1),
        ("math", "<answer>The answer is 5</answer>", "5", 1),
        ("math", r"\boxed{3}. No wait, \boxed{5}", "5", 1),
        ("math", r"\boxed{0.0000002}", "0.0000001", 0),
        ("math", r"\boxed{tea}", "eat", 0),
        ("math", r"\boxed{\text{East}}", "east", 1),
        ("puzzle", "A, B", "B", 0),
        ("puzzle", "x+1", "x-1", 0),
        ("puzzle", "C", "C++", 0),
        ("flan", "The answer is: ", "A", 0),
        ("flan", "The answer is: (a)", "A", 1),
        ("string_matcher", "<answer>1,000</answer>", "1000", 1),
        ("string_matcher", "<answer>35</answer>", "3.5", 0),
        ("string_matcher", "<answer>5</answer>", "-5", 0),
        ("string_matcher", "yes", "yes", 0),
        ("puzzle", "no</think> Yes.", "yes", 1),
        ("re_search", "<finish>NYC</finish>", '["New York", "nyc"]', 1),
        ("string_f1", "the red red fox", "red dog", 0.4),
        ("re_search_f1", "<finish>cat</finish>", "dog", 0.1),
        ("re_search_f1", "dog", "dog", 0),
        ("passthrough", "a", None, 0),
    ],
)
def test_the_other_verifiers_of_text(name, response, answer, score):
    assert verify(name, response, answer) == score


@pytest.mark.parametrize(
    ("name", "scores"), [("max_length", [0.5, 1, 0.8, 0]), ("up_to_max_length", [1, 1, 0.8, 0])]
)
def test_lengths(name, scores):
    config = {"reward.length_scale": 10}
    assert [verify(name, "", 10, num_tokens=n, config=config) for n in (5, 10, 12, 99)] == scores


def gym_truth(task):
    entry = reasoning_gym.create_dataset(task, seed=0)[0]
    return {"task": task, "options": {"seed": 0}, "entry": entry}


@pytest.mark.parametrize(
    "task", ["game_of_life_halting", "complex_arithmetic", "prime_factorization"]
)
def test_nonsense_neither_scores_nor_fails(task):
    truth = gym_truth(task)
    assert verify("reasoning_gym", truth["entry"]["answer"], truth) == 1
    assert all(verify("reasoning_gym", text, truth) < 0.1 for text in ("I do not know.", "nan"))


def test_a_task_scores_its_own_problems():
    truth = gym_truth("chain_sum")
    assert verify("reasoning_gym", f"<answer>{truth['entry']['answer']}</answer>", truth) == 1
    assert verify("reasoning_gym", "no idea", truth) == 0


@pytest.mark.parametrize(
    "task",
    ["spiral_matrix", "n_queens", "binary_matrix", "string_insertion", "countdown", "puzzle24"],
)
def test_scorers_that_execute_the_response_are_sandboxed(task):
    assert table.contained("reasoning_gym", gym_truth(task)) == table.CONTAINED_GYM
    (score,) = table.score_group("reasoning_gym", ["1"], gym_truth(task))
    assert "must not run outside a sandbox" in score.cause


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("gsm9k", "1", "no verifier"),
        ("gsm8k", "1/2", "needs a number"),
        ("exact_match", " ", "needs text"),
        ("exact_match", float("nan"), "needs text"),
        ("reasoning_gym", "1", "gym: task"),
        ("math", " ", "or an expression"),
        ("string_f1", [], "needs text"),
        ("max_length", "many", "needs a number of tokens"),
        ("max_length", 5, "needs num_tokens"),
        ("rubric", {"rubrics": []}, "with some weight"),
        ("general-quality_ref", None, "needs the reference"),
    ],
)
def test_an_unsuitable_answer_is_an_error_and_not_a_zero(name, answer, message):
    with pytest.raises(ValueError, match=message):
        verify(name, "1", answer)


def test_verifying_imports_no_jax():
    code = "import sys, jgrpo.rewards.worker, reasoning_gym; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("gap", ["assistantfinal", "<|start|>assistant<|channel|>final<|message|>"])
def test_of_gpt_oss_only_the_final_channel_is_graded(gap):
    for extract in extraction.after_thinking, extraction.final_answer:
        assert extract(f"analysisIt may be <answer>41</answer>.{gap}42") == "42"
