"""SmolLM2 learns to pick the largest or the smallest of six numbers.

    python -m jgrpo.train --config=experiments/lists.py --workdir=runs/lists

The format and the choice have a reward each, so the metrics show them apart.
"""

import random
import re
from typing import Any

FORMAT_WEIGHT = 0.5
# A narrow range, so that the tens alone often do not decide.
_NUMBERS = range(10, 60)


def problems(count: int, seed: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(seed), []
    for _ in range(count):
        numbers = rng.sample(_NUMBERS, 6)
        word, pick = rng.choice([("largest", max), ("smallest", min)])
        prompt = [
            {"role": "system", "content": "Give only the answer."},
            {"role": "user", "content": f"Which is the {word}: {', '.join(map(str, numbers))}?"},
        ]
        rows.append({"prompt": prompt, "numbers": numbers, "answer": str(pick(numbers))})
    return rows


def well_formed(completions: list[list[dict]], numbers: list[list[int]], **_: Any) -> list[float]:
    """1 if a response has just one number, which is from the list and comes at its end."""
    matches = [re.fullmatch(r"\D*(\d+)\.?", turns[0]["content"].strip()) for turns in completions]
    return [
        float(match is not None and match[1] in map(str, listed))
        for match, listed in zip(matches, numbers, strict=True)
    ]


def correct(completions: list[list[dict]], answer: list[str], **_: Any) -> list[float]:
    """1 if a response's first number is the right one, whatever surrounds it."""
    found = [re.findall(r"\d+", turns[0]["content"]) for turns in completions]
    return [float(own[:1] == [expected]) for own, expected in zip(found, answer, strict=True)]


def get_config() -> Any:
    from jgrpo.config import preset  # TRL imports this file for its rewards, and has no jgrpo.

    config = preset("base")
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.train, config.data.eval = problems(2000, seed=0), problems(256, seed=1)
    config.reward.function = f"{__file__}:correct + {__file__}:well_formed:weight={FORMAT_WEIGHT}"
    config.rollout.max_new_tokens = 10
    config.optimizer.learning_rate = 1e-5
    config.num_steps, config.eval.every = 64, 8
    return config
