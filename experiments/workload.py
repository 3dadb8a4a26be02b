"""The benchmark's `short` workload: its sizes, its prompts and its reward."""

import random
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP, GROUP_SIZE, NEW_TOKENS = 8, 8, 64
PROMPT_TOKENS = range(48, 97)  # With the chat template.
LEARNING_RATE = 1e-6


def word_problem(rng: random.Random) -> dict[str, Any]:
    name = rng.choice(["Ana", "Ben", "Chloe", "Dev", "Emma", "Farid"])
    things = rng.choice(["apples", "books", "coins", "pens", "stamps"])
    total = rng.randint(30, 99)
    sentences = [f"{name} has {total} {things}."]
    for _ in range(rng.randint(1, 5)):
        change = rng.randint(2, 20)
        buys = rng.random() < 0.5 or change > total
        total += change if buys else -change
        sentences.append(
            f"Then {name} " + (f"buys {change} more." if buys else f"gives {change} away.")
        )
    question = " ".join([*sentences, f"How many {things} are left?"])
    return {"prompt": [{"role": "user", "content": question}], "answer": str(total)}


def problems(tokenizer: Any, count: int) -> list[dict[str, Any]]:
    """Seeded word problems whose prompts have the workload's length."""
    rng, rows = random.Random(0), []
    while len(rows) < count:
        row = word_problem(rng)
        encoded = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
        if len(encoded["input_ids"]) in PROMPT_TOKENS:
            rows.append(row)
    return rows


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """1 for naming the answer, plus the share of digits, so that a group's rewards differ."""
    texts = [completion[0]["content"] for completion in completions]
    return [
        (expected in text) + sum(map(str.isdigit, text)) / max(len(text), 1)
        for text, expected in zip(texts, answer, strict=True)
    ]
