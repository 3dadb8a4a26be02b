import subprocess
import sys

import pytest
import reasoning_gym

from jgrpo.rewards import verify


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


def gym_truth(task):
    entry = reasoning_gym.create_dataset(task, seed=0)[0]
    return {"task": task, "options": {"seed": 0}, "entry": entry}


def test_a_task_scores_its_own_problems():
    truth = gym_truth("chain_sum")
    assert verify("reasoning_gym", f"<answer>{truth['entry']['answer']}</answer>", truth) == 1
    assert verify("reasoning_gym", "no idea", truth) == 0


@pytest.mark.parametrize(
    "task",
    ["spiral_matrix", "n_queens", "binary_matrix", "string_insertion", "countdown", "puzzle24"],
)
def test_scorers_that_execute_the_response_are_refused(task):
    with pytest.raises(ValueError, match="run the model's text as code"):
        verify("reasoning_gym", "1", gym_truth(task))


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("gsm9k", "1", "unknown verifier"),
        ("gsm8k", "1/2", "needs a number"),
        ("exact_match", " ", "needs text"),
        ("exact_match", float("nan"), "needs text"),
        ("reasoning_gym", "1", "gym: task"),
    ],
)
def test_an_unsuitable_answer_is_an_error_and_not_a_zero(name, answer, message):
    with pytest.raises(ValueError, match=message):
        verify(name, "1", answer)


def test_verifying_imports_no_jax():
    code = "import sys, jgrpo.rewards.worker, reasoning_gym; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
