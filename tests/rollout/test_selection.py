"""Options that spend samples where there is signal: each acts, and resumes exactly."""

import pytest

from tests.runs import outcome

OPTIONS = {
    "screen": "stream.screen=2",
    "greso": "stream.skip_by_history",
    "pods": "loss.advantages=experiments/pods.py:pods:keep=2",
}


@pytest.mark.parametrize("option", OPTIONS)
def test_it_changes_the_run_and_resumes_exactly(train, tmp_path, option):
    def run(name, steps, *more):
        settings = f"num_steps={steps}", "stream.async_steps=1", "eval.every=4", *more
        train(tmp_path / name, *settings, "optimizer.learning_rate=2e-4", reward="has_seven")
        return outcome(tmp_path / name)

    whole = run("whole", 12, OPTIONS[option])
    assert whole[2] != run("without", 12)[2]
    run("resumed", 8, OPTIONS[option])
    assert run("resumed", 12, OPTIONS[option]) == whole
