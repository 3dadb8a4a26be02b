"""A run's training and evaluation problems: read, tokenised, and put in order by Grain."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import grain

from jgrpo.config.schema import DataConfig
from jgrpo.data import gym
from jgrpo.data.jsonl import read_jsonl
from jgrpo.data.problem import Problem
from jgrpo.errors import InputError

log = logging.getLogger(__name__)

# From a prompt and the system prompt to token ids.
Encode = Callable[[str | list[dict[str, str]], str], list[int]]


def read_problems(config: DataConfig) -> tuple[list[Problem], list[Problem]]:
    """The training problems and the held-out ones."""
    held_out: list[Problem] = []
    if config.eval.startswith("gym:"):
        held_out = gym.evaluation_problems(config.eval)
    elif config.eval:
        held_out = read_jsonl(Path(config.eval).expanduser())
    texts = {problem.text for problem in held_out}
    if config.train.startswith("gym:"):
        return gym.training_problems(config.train, texts), held_out
    train = read_jsonl(Path(config.train).expanduser())
    if shared := len(texts & {problem.text for problem in train}):
        log.warning("%d prompts of data.eval are in data.train too, so are not held out", shared)
    return train, held_out


def tokenize(problems: Sequence[Problem], encode: Encode, config: DataConfig) -> list[Problem]:
    """Gives the problems their tokens, and drops and reports those that are too long."""
    kept, dropped = [], []
    for problem in problems:
        try:
            tokens = tuple(encode(problem.prompt, config.system_prompt))
        except InputError as error:
            raise InputError(f"{problem.origin}: {error}") from error
        if not tokens:
            raise InputError(f"{problem.origin}: the prompt has no tokens")
        if len(tokens) <= config.max_prompt_tokens:
            kept.append(dataclasses.replace(problem, tokens=tokens))
        else:
            dropped.append(f"{problem.origin}, with {len(tokens)} tokens")
    if dropped:
        report = (
            f"{len(dropped)} of {len(problems)} prompts are longer than data.max_prompt_tokens "
            f"({config.max_prompt_tokens}); the first is {dropped[0]}"
        )
        if not kept:
            raise InputError(report)
        log.warning("dropped: %s", report)
    return kept


def prompt_iterator(
    problems: Sequence[Problem], *, seed: int, epochs: int | None
) -> grain.DatasetIterator[Problem]:
    """The problems in a new seeded order for each epoch; without end if `epochs` is None."""
    dataset = grain.MapDataset.source(problems).shuffle(seed).repeat(epochs)
    return iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))
