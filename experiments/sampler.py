"""Measures whether the native sampler's cost follows the tokens that exist, and not the longest.

Each run samples 8 x 8 responses of forced lengths from SmolLM2-135M, in a process of its own. The
cases take turns, so that a busy moment of the host falls on all of them.
"""

import argparse
import multiprocessing
import resource
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from scripted import force_lengths

from jgrpo.config.sections.model import MeshConfig, ModelConfig
from jgrpo.engines.native.cache import with_budget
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
    baseline: str | None = None  # The case that this one is compared with.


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
CASES = {
    "equal, as even": Case(equal_to(EVEN), 1024),
    "even": Case(EVEN, 1024, "equal, as even"),
    "equal, as skewed": Case(equal_to(SKEWED), 1024),
    "skewed": Case(SKEWED, 1024, "equal, as skewed"),
    "limit 256": Case(BRIEF, 256),
    "limit 8192": Case(BRIEF, 8192, "limit 256"),
}


def run(case: Case, dtype: Any) -> tuple[float, float]:
    """Returns the seconds that sampling takes once it is compiled, and the process's peak GiB."""
    runtime.configure_process()
    folder = model_folder(MODEL, weights=True)
    config = ModelConfig(dtype=dtype)
    model = make_model(read_architecture(folder), config, MeshConfig(), jax.devices())
    params = load_params(folder, param_shapes(model))
    sampling = Sampling(
        distribution=Distribution(),
        group_size=GROUP_SIZE,
        max_new_tokens=case.max_new_tokens,
        eos_ids=(),
        slots=COUNT,
        max_prompts=PROMPTS,
        max_prompt_tokens=PROMPT_TOKENS,
    )
    engine = NativeEngine(model, Tokenizer(folder))
    engine.set_weights(params, 0)
    sampler = engine.sampler(with_budget(model, sampling, None, params), seed=0)
    prompts = np.random.default_rng(0).integers(100, 9000, (PROMPTS, PROMPT_TOKENS)).tolist()
    requests = [Request(i, prompt, [Response()] * GROUP_SIZE) for i, prompt in enumerate(prompts)]

    for lengths in ([1], case.lengths):  # The first round compiles.
        with force_lengths(lengths):
            started = time.perf_counter()
            groups = complete(sampler, requests)
            sampler.pause(finish=False)
    seconds = time.perf_counter() - started
    assert [len(response.tokens) for group in groups for response in group] == case.lengths
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    results: dict[str, list[tuple[float, float]]] = {name: [] for name in arguments.cases}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        # Fill the compilation cache, so that the compiler's memory is in no run's peak.
        for limit in {CASES[name].max_new_tokens for name in results}:
            pool.apply(run, (Case([1] * COUNT, limit), arguments.dtype))
        for name in list(results) * arguments.rounds:
            results[name].append(pool.apply(run, (CASES[name], arguments.dtype)))
            print("{}: {:.1f} s, {:.2f} GiB".format(name, *results[name][-1]), flush=True)

    print("\n| Case | Tokens | Keys attended | Seconds (range) | Peak GiB | Time | Memory |")
    print("|---" * 7 + "|")
    medians = {name: np.median(runs, axis=0) for name, runs in results.items()}
    for name, (seconds, peak) in medians.items():
        case, times = CASES[name], [seconds for seconds, _ in results[name]]
        base = medians.get(case.baseline or "")
        ratios = f"{seconds / base[0]:.2f}x | {peak / base[1]:.2f}x" if base is not None else "|"
        print(
            f"| {name} | {sum(case.lengths):,} | {attended(case.lengths) / 1e6:.2f}M "
            f"| {seconds:.1f} ({min(times):.1f} to {max(times):.1f}) | {peak:.2f} | {ratios} |"
        )


if __name__ == "__main__":
    main()
