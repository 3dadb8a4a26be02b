"""Times GRPO steps of TRL, Tunix and jgrpo, one after the other, on this machine's CPU."""

import argparse
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import trainers
from measure import Measurement
from peer import Job
from workload import WORKLOADS

from jgrpo.learner.throughput import measured_peak


class Result(NamedTuple):
    cold: float  # Seconds to the end of step 1, with an empty compile cache.
    run: Measurement  # A second run, with a warm compile cache.

    @property
    def warm(self) -> float:
        return self.run.metrics[0]["time/wall"]

    @property
    def step(self) -> float:
        return self.run.median("time/step")


def time_trainer(name: str, run: Callable[..., Measurement], job: Job) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        # TRL compiles nothing. The others' cold run ends with its first line of metrics.
        cold = None if name == "TRL" else run(job, Path(cache), until=bool)
        warm = run(job, Path(cache))
        return Result((cold or warm).metrics[0]["time/wall"], warm)


def report(job: Job, results: dict[str, Result], peak: float) -> None:
    print("| Trainer | Step, s (range) | Sampling | Rest | Tokens | Of peak | Cold | Warm | GiB |")
    print("|---" * 9 + "|")
    for name, result in results.items():
        run, step = result.run, result.step
        steps, sampling = run.steady("time/step"), run.median("time/sample")
        tokens = run.median("tokens/generated")
        share = trainers.least_flops(job, tokens) / step / peak
        print(
            f"| {name} | {step:.1f} ({min(steps):.1f} to {max(steps):.1f}) | {sampling:.1f} "
            f"| {step - sampling:.1f} | {tokens:.0f} | {share:.0%} "
            f"| {result.cold:.0f} | {result.warm:.0f} | {run.peak_gib:.1f} |"
        )
    *peers, ours = results.values()
    if peers:
        print(
            f"\nAgainst the best peer at each: {min(p.step for p in peers) / ours.step:.2f}x as "
            f"fast, {ours.warm / min(p.warm for p in peers):.2f}x the warm start, "
            f"{ours.run.peak_gib / min(p.run.peak_gib for p in peers):.2f}x the memory."
        )


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\s*: (.*)", info.read_text())) if info.exists() else {}
    keys = [key for key in ("model name", "cpu family", "model") if key in fields]
    return ", ".join([f"{os.cpu_count()} cores", *(f"{key} {fields[key]}" for key in keys)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="the first is not counted")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--peers", nargs="*", choices=trainers.PEERS, default=trainers.PEERS)
    parser.add_argument("--venvs", type=Path, default=Path(), help="where the peers are installed")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")

    jax.config.update("jax_platforms", "cpu")
    runners: dict[str, Callable[..., Measurement]] = {
        name: functools.partial(trainers.run_peer, name, trainers.install(name, arguments.venvs))
        for name in arguments.peers
    }
    runners["jgrpo"] = trainers.run_jgrpo
    jobs = {own: trainers.job_for(WORKLOADS[own], arguments.steps) for own in arguments.workloads}
    dtype = trainers.product_dtype()
    peak = measured_peak(dtype, 1536)
    results = {
        own: {name: time_trainer(name, run, job) for name, run in runners.items()}
        for own, job in jobs.items()
    }
    versions = [package for name in arguments.peers for package in trainers.PEERS[name]]
    print(f"\n{describe_machine()}; {peak / 1e9:.0f} GFLOP/s in {dtype}")
    print(*versions, f"jax=={jax.__version__} for jgrpo", sep=", ")
    for own, job in jobs.items():
        print(f"\nWorkload {own}\n")
        report(job, results[own], peak)


if __name__ == "__main__":
    main()
