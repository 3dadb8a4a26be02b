"""Scores responses to IFEval with jgrpo and with lm-evaluation-harness, and lists the differences.

It needs `pip install 'lm-eval[ifeval]'`, IFEval's prompts, and folders that `jgrpo.evaluate` wrote.
"""

import argparse
import collections
import random
from pathlib import Path

import langdetect
from instructions import lines
from lm_eval.tasks.ifeval.utils import process_results

from jgrpo.reporting.instructions import MODES, verdicts
from jgrpo.rewards.verifiers.ifeval.labels import read_instructions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    random.seed(0)  # The harness draws a letter where a row's is no letter, such as "#".
    langdetect.DetectorFactory.seed = 0

    rows = {row["prompt"]: row for row in lines(arguments.prompts)}
    counts = collections.Counter()
    for folder in arguments.folders:
        for line in lines(folder / "responses.jsonl"):
            row, response = rows[line["prompt"]], line["response"]
            theirs = process_results(row, [response])
            differences = [
                f"{verdict.kind}, {mode}: jgrpo says {ours} for {row['kwargs'][i]}"
                for i, verdict in enumerate(verdicts(response, read_instructions(row)))
                for mode in MODES
                if (ours := getattr(verdict, mode)) != theirs[f"inst_level_{mode}_acc"][i]
            ]
            counts[not differences] += 1
            for difference in differences:
                print(f"{folder}, key {row['key']}, {difference}")
    share = counts[True] / counts.total()
    print(f"All verdicts agree on {counts[True]} of {counts.total()} responses: {share:.2%}")


if __name__ == "__main__":
    main()
