"""The benchmark's workloads: their sizes, their prompts and their reward."""

import random
import re
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8


class Workload(NamedTuple):
    prompts: int  # Prompts per step.
    prompt_tokens: range  # The allowed prompt lengths, including the chat template.
    # The fewest and most clauses in a problem, chosen to give prompts of about that length.
    clauses: tuple[int, int]
    new_tokens: int
    microbatch: int  # The microbatch size that suits TRL.
    shots: int = 0  # Solved problems, in a system message that all prompts share.


SHORT = Workload(8, range(48, 97), (1, 5), 64, 8)
LONG = Workload(4, range(384, 449), (40, 50), 32, 4)
FEWSHOT = Workload(4, range(560, 721), (2, 4), 32, 4, shots=12)
WORKLOADS = {"short": SHORT, "long": LONG, "fewshot": FEWSHOT}


def word_problem(rng: random.Random, clauses: tuple[int, int]) -> dict[str, Any]:
    name = rng.choice(["Ana", "Ben", "Chloe", "Dev", "Emma", "Farid"])
    things = rng.choice(["apples", "books", "coins", "pens", "stamps"])
    total = rng.randint(30, 99)
    sentences = [f"{name} has {total} {things}."]
    for _ in range(rng.randint(*clauses)):
        change = rng.randint(2, 20)
        buys = rng.random() < 0.5 or change > total
        total += change if buys else -change
        sentences.append(
            f"Then {name} " + (f"buys {change} more." if buys else f"gives {change} away.")
        )
    question = " ".join([*sentences, f"How many {things} are left?"])
    return {"prompt": [{"role": "user", "content": question}], "answer": str(total)}


def problems(tokenizer: Any, workload: Workload, count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Returns seeded word problems whose prompts have the workload's length."""
    rng, rows, system = random.Random(seed), [], []
    if workload.shots:
        solved = problems(tokenizer, SHORT, workload.shots, seed + 1)
        shots = [f"{row['prompt'][0]['content']}\nAnswer: {row['answer']}" for row in solved]
        text = "\n\n".join(["Explain each step. Some earlier problems:", *shots])
        system = [{"role": "system", "content": text}]
    while len(rows) < count:
        row = word_problem(rng, workload.clauses)
        row["prompt"] = system + row["prompt"]
        encoded = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
        if len(encoded["input_ids"]) in workload.prompt_tokens:
            rows.append(row)
    return rows


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """Gives 1 for containing the answer, plus the share of digits so that rewards differ."""
    texts = [completion[0]["content"] for completion in completions]
    return [
        (expected in text) + sum(map(str.isdigit, text)) / max(len(text), 1)
        for text, expected in zip(texts, answer, strict=True)
    ]


def last_number(
    completions: list[list[dict[str, str]]], answer: list[str], **_: Any
) -> list[float]:
    """The quickstart's reward, for a trainer that lacks jgrpo's verifiers."""
    texts = [completion[0]["content"].replace(",", "") for completion in completions]
    numbers = [re.findall(r"(?<!\d)-?\d+(?:\.\d+)?", text) for text in texts]
    return [
        float(bool(own) and float(own[-1]) == float(expected))
        for own, expected in zip(numbers, answer, strict=True)
    ]
