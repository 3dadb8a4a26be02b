"""IFEval's figures: accuracy by prompt and by instruction, strict and loose, and by kind."""

import collections
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from jgrpo.reporting.accuracy import interval
from jgrpo.rewards.verifiers.answers.extraction import answer_text
from jgrpo.rewards.verifiers.ifeval.labels import Instruction

MODES = "strict", "loose"


class Verdict(NamedTuple):
    """Whether one response obeys one instruction."""

    kind: str
    strict: bool
    loose: bool


def verdicts(response: str, instructions: Sequence[Instruction]) -> list[Verdict]:
    text = answer_text(response)
    return [Verdict(x.kind, x.is_obeyed(text), x.is_loosely_obeyed(text)) for x in instructions]


def figures(prompts: Sequence[Sequence[Sequence[Verdict]]]) -> dict[str, Any]:
    """Summarises verdicts that are listed by prompt, then by response, then by instruction."""
    flat = [[verdict for response in prompt for verdict in response] for prompt in prompts]
    whole = [
        [Verdict("", all(v.strict for v in r), all(v.loose for v in r)) for r in prompt]
        for prompt in prompts
    ]
    counts = collections.Counter(verdict.kind for prompt in prompts for verdict in prompt[0])
    levels = {"prompt": _shares(whole, len(prompts)), "instruction": _shares(flat, counts.total())}
    return levels | {
        "mean": statistics.fmean(x[mode]["accuracy"] for x in levels.values() for mode in MODES),
        "kinds": {
            kind: _shares([[v for v in prompt if v.kind == kind] for prompt in flat], count)
            for kind, count in sorted(counts.items())
        },
    }


def _shares(prompts: Sequence[Sequence[Verdict]], count: int) -> dict[str, Any]:
    """Each prompt is one cluster of the interval, since its verdicts are correlated."""
    prompts = [prompt for prompt in prompts if prompt]
    tries, shares = list(map(len, prompts)), dict[str, Any](count=count)
    for mode in MODES:
        obeyed = [sum(getattr(verdict, mode) for verdict in prompt) for prompt in prompts]
        shares[mode] = {"accuracy": sum(obeyed) / sum(tries), "interval": interval(obeyed, tries)}
    return shares


def table(summary: dict[str, Any]) -> str:
    """Lays out what `figures` returned."""
    rows = [["instructions obeyed", "count", "strict", "95% interval", "loose", "95% interval"]]
    totals = {"by prompt": summary["prompt"], "by instruction": summary["instruction"]}
    for name, shares in (summary["kinds"] | totals).items():
        rows.append([name, f"{shares['count']:,}"])
        for share in map(shares.get, MODES):
            rows[-1] += f"{share['accuracy']:.1%}", "{:.1%} to {:.1%}".format(*share["interval"])
    body = tabulate(rows, "firstrow", colalign=["left"], stralign="right", disable_numparse=True)
    return f"{body}\nthe mean of the last four figures: {summary['mean']:.1%}"
