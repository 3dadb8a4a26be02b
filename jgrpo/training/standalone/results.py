"""The results of `python -m jgrpo.evaluate`: its figures, their tables, and each response."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from jgrpo.reporting import accuracy, instructions
from jgrpo.reporting.instructions import Verdict
from jgrpo.rewards.verifiers.answers.extraction import without_stop
from jgrpo.rewards.verifiers.ifeval.labels import read_instructions
from jgrpo.rollout.evaluation import summarise
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.system import log
from jgrpo.training import console
from jgrpo.workdir.records import request_info


def _verdicts(group: ScoredGroup, stop: Sequence[str]) -> list[list[Verdict]]:
    """Each response's verdicts on the row's IFEval instructions, of which it may have none."""
    truths = (truth for name, truth in group.problem.checks if name.startswith("ifeval"))
    given = [instruction for truth in truths for instruction in read_instructions(truth)]
    return [instructions.verdicts(without_stop(r.answer, stop), given) for r in group.responses]


def figures(groups: Sequence[ScoredGroup], stop: Sequence[str]) -> dict[str, Any]:
    samples = len(groups[0].responses)
    solved = [sum(map(group.is_solved, group.rewards)) for group in groups]
    judged = [verdicts for group in groups if (verdicts := _verdicts(group, stop))[0]]
    return {
        "problems": len(groups),
        "samples": samples,
        **{name: None if math.isnan(x) else x for name, x in summarise(groups).items()},
        "interval": accuracy.interval(solved, [samples] * len(groups)),
        "pass_at": {k: accuracy.pass_at(k, solved, samples) for k in accuracy.reported_ks(samples)},
        **({"instructions": instructions.figures(judged)} if judged else {}),
    }


def show(results: dict[str, Any]) -> None:
    ks = list(results["pass_at"])[1:]
    rows = [["source", "problems", "accuracy", "95% interval", *(f"pass@{k}" for k in ks)]]
    rows[0] += "tokens", "truncated"
    sources = list(results["sources"].items())
    for name, figures in sources + [("all", results)] * (len(sources) > 1):
        rows.append(
            [
                repr(name)[1:-1],  # So that a file's control characters cannot act on the terminal.
                f"{figures['problems']:,}",
                f"{figures['accuracy']:.1%}",
                "{:.1%} to {:.1%}".format(*figures["interval"]),
                *(f"{figures['pass_at'][k]:.1%}" for k in ks),
                f"{figures['mean_length']:.1f}",
                f"{figures['truncated']:.0%}",
            ]
        )
    table = tabulate(rows, "firstrow", colalign=["left"], stralign="right", disable_numparse=True)
    log.info("\n%s\n", table)
    for name, figures in sources:
        if "instructions" in figures:
            heading = f"{name!r}:\n" * (len(sources) > 1)
            log.info("%s%s\n", heading, instructions.table(figures["instructions"]))
    console.warn_of_unscored(results["unscored"])


def responses(groups: Sequence[ScoredGroup], stop: Sequence[str]) -> Iterator[dict[str, Any]]:
    for group in groups:
        problem, verdicts = group.problem, _verdicts(group, stop)
        for i, (response, reward) in enumerate(zip(group.responses, group.rewards, strict=True)):
            yield {
                "source": problem.source,
                "origin": problem.origin,
                "sample": i,
                "prompt": problem.prompt,
                "ground_truth": problem.answer,
                "response": response.text,
                "response_tokens": response.tokens,
                "finish_reason": response.finish_reason,
                "request_info": request_info(problem, response),
                "reward": reward,
                "solved": group.is_solved(reward),
                **({"instructions": [v._asdict() for v in verdicts[i]]} if verdicts[i] else {}),
                **group.extra(i),
            }
