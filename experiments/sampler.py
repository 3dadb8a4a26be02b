"""Measures whether the native sampler's cost follows the tokens that exist, and not the longest.

A case samples 8 x 8 responses of forced lengths from SmolLM2-135M. It takes turns with its baseline
every few tokens, so that a busy moment of the host falls on both.
"""

import argparse
import math
import multiprocessing
import resource
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scripted import force_lengths

from jgrpo.config.sections.model import MeshConfig, ModelConfig
from jgrpo.engines.native.cache import with_budget
from jgrpo.engines.native.decoding import BURST
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.protocol import Request, Response, complete
from jgrpo.engines.sampling import Sampling
from jgrpo.models.architecture import read_architecture
from jgrpo.models.devices import make_model
from jgrpo.models.hf.hub import model_folder
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import load_params, param_shapes
from jgrpo.ops.sampling import Distribution
from jgrpo.system import runtime

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP_SIZE, PROMPT_TOKENS = 8, 8, 72
COUNT = PROMPTS * GROUP_SIZE


class Case(NamedTuple):
    lengths: list[int]
    max_new_tokens: int


def attended(lengths: list[int]) -> int:
    """The keys that decoding attends to, summed over all tokens."""
    return sum(n * PROMPT_TOKENS + n * (n - 1) // 2 for n in lengths)


def shuffled(lengths: np.ndarray) -> list[int]:
    return np.random.default_rng(0).permutation(np.rint(lengths).astype(int)).tolist()


def equal_to(lengths: list[int]) -> list[int]:
    """The equal lengths that attend to as many keys as `lengths`."""
    options = ([n] * COUNT for n in range(1, max(lengths)))
    return min(options, key=lambda equal: abs(attended(equal) - attended(lengths)))


EVEN, SKEWED = shuffled(np.linspace(8, 1024, COUNT)), shuffled(np.geomspace(8, 1024, COUNT))
BRIEF = shuffled(np.linspace(8, 256, COUNT))
PAIRS = {  # A baseline, and the case.
    "even": (Case(equal_to(EVEN), 1024), Case(EVEN, 1024)),
    "skewed": (Case(equal_to(SKEWED), 1024), Case(SKEWED, 1024)),
    "limit": (Case(BRIEF, 256), Case(BRIEF, 8192)),
}


def load_engine(dtype: Any) -> NativeEngine:
    runtime.configure_process()
    folder, config = model_folder(MODEL, weights=True), ModelConfig(dtype=dtype)
    model = make_model(read_architecture(folder), config, MeshConfig(), jax.devices())
    engine = NativeEngine(model, Tokenizer(folder))
    engine.set_weights(load_params(folder, param_shapes(model)), 0)
    return engine


def turns(engine: NativeEngine, case: Case) -> Iterator[float]:
    """Samples a case, and yields roughly the share that is done. The first turn only compiles."""
    sampling = Sampling(
        distribution=Distribution(),
        group_size=GROUP_SIZE,
        max_new_tokens=case.max_new_tokens,
        eos_ids=(),
        slots=COUNT,
        max_prompts=PROMPTS,
        max_prompt_tokens=PROMPT_TOKENS,
    )
    sampler = engine.sampler(with_budget(engine.model, sampling, None, engine.params), seed=0)
    prompts = np.random.default_rng(0).integers(100, 9000, (PROMPTS, PROMPT_TOKENS)).tolist()
    requests = [Request(i, prompt, [Response()] * GROUP_SIZE) for i, prompt in enumerate(prompts)]
    with force_lengths([1]):
        complete(sampler, requests)
    sampler.pause(finish=False)
    yield 0

    with force_lengths(case.lengths):
        for request in requests:
            sampler.submit(request)
    results, steps = [], 0
    while len(results) < PROMPTS:
        results += sampler.step()
        yield (steps := steps + BURST) / max(case.lengths)
    sampler.pause(finish=False)
    assert [len(r.tokens) for _, group, _ in sorted(results) for r in group] == case.lengths


def run(cases: Sequence[Case], dtype: str) -> tuple[list[float], float]:
    """Returns the seconds that each case takes, and the process's peak memory in GiB."""
    engine = load_engine(dtype)
    runs = [turns(engine, case) for case in cases]
    shares, seconds = [next(own) for own in runs], [0.0] * len(runs)
    while min(shares) < math.inf:
        behind, started = shares.index(min(shares)), time.perf_counter()
        shares[behind] = next(runs[behind], math.inf)
        seconds[behind] += time.perf_counter() - started
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    arguments = parser.parse_args()

    print("| Case | Lengths | Limit | Keys attended | Seconds | Ratio |\n" + "|---" * 6 + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in arguments.cases:
            times, _ = pool.apply(run, (PAIRS[name], arguments.dtype))
            for (lengths, limit), seconds in zip(PAIRS[name], times, strict=True):
                print(
                    f"| {name} | {min(lengths)} to {max(lengths)} | {limit} "
                    f"| {attended(lengths) / 1e6:.2f}M "
                    f"| {seconds:.1f} | {seconds / times[0]:.2f}x |",
                    flush=True,
                )
        # Memory needs a process for each case. Their programs now come from the compilation cache.
        for case in PAIRS["limit"] if "limit" in arguments.cases else ():
            _, peak = pool.apply(run, ([case], arguments.dtype))
            print(f"peak memory with a limit of {case.max_new_tokens}: {peak:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
