import numpy as np
import pytest

from jgrpo.reporting.instructions import Verdict, figures, verdicts
from jgrpo.rewards.verifiers.ifeval.labels import Instruction

QUOTED = Instruction("startend:quotation", {})


@pytest.mark.parametrize(
    ("response", "strict", "loose"),
    [
        ('"Hi"', True, True),
        ('Sure:\n"Hi"', False, True),
        ('"Hi"\nMore?', False, True),
        ('Sure:\n\n**"Hi"**\nMore?', False, True),
        ('Sure:\nHere:\n"Hi"', False, False),
    ],
)
def test_loose_forgives_the_first_line_the_last_and_asterisks(response, strict, loose):
    assert verdicts(response, [QUOTED]) == [(QUOTED.kind, strict, loose)]


def test_cutting_the_only_line_obeys_nothing():
    assert not verdicts("a, b", [Instruction("punctuation:no_comma", {})])[0].loose


def test_the_four_figures_and_each_kinds():
    first = [Verdict("a", True, True), Verdict("b", False, True), Verdict("b", True, True)]
    summary = figures([[first], [[Verdict("a", True, True)]], [[Verdict("a", False, False)]]])

    def shares(x):
        return x["count"], x["strict"]["accuracy"], x["loose"]["accuracy"]

    assert shares(summary["prompt"]) == (3, 1 / 3, 2 / 3)
    assert shares(summary["instruction"]) == (5, 3 / 5, 4 / 5)
    assert list(map(shares, summary["kinds"].values())) == [(3, 2 / 3, 2 / 3), (2, 1 / 2, 1)]
    assert summary["mean"] == pytest.approx(0.6)


def test_the_interval_allows_for_a_prompts_instructions_going_together():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        draws = (rng.random(rng.integers(1, 7)) < p for p in rng.beta(0.2, 0.2, 60))
        summary = figures([[[Verdict("a", x, x) for x in draw.tolist()]] for draw in draws])
        low, high = summary["instruction"]["strict"]["interval"]
        covered.append(low <= 0.5 <= high)
    assert 0.91 < np.mean(covered) < 0.98
