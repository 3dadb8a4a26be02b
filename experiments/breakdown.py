"""Shows where the time of a jgrpo step goes on the CPU, from XLA's profile of step 2."""

import argparse
import collections
import gzip
import json
import os
import re
import tempfile
from pathlib import Path

import trainers
from workload import WORKLOADS

PROGRAMS = {
    "jit_prefill": "Prefill",
    "jit_copy": "Prefill",
    "jit_decode": "Decode",
    "jit_accumulate": "Gradient",
}
WEIGHTS, ATTENTION, REST = KINDS = "Products with weights", "Attention's products", "All else"


def kinds_of_operations(program: str) -> dict[str, str]:
    """Maps each operation in a compiled program's HLO text to one of `KINDS`.

    Loops, calls and conditionals are left out, since the operations inside them are counted.
    """
    bodies = dict(re.findall(r"^(%\S+) \(.*?\{\n(.*?)^\}", program, re.M | re.S))
    kinds = {}
    for name, line in re.findall(r"^\s+(?:ROOT )?%(\S+) = (.*)", program, re.M):
        if re.search(r" (while|call|conditional)\(", line):
            continue
        text = line + "".join(bodies[own] for own in re.findall(r"calls=(%[\w.-]+)", line))
        # `oi` is the weight matrix in the einsum subscripts of `linear`.
        with_weights = re.search(r'op_name="[^"]*\boi\b', text)
        kinds[name] = (WEIGHTS if with_weights else ATTENTION) if " dot(" in text else REST
    return kinds


def seconds_by_kind(trace: Path, dump: Path) -> collections.Counter[tuple[str, str]]:
    kinds = {
        program: kinds_of_operations(file.read_text())
        for program in PROGRAMS
        for file in dump.glob(f"*.{program}.cpu_after_optimizations.txt")
    }
    seconds: collections.Counter[tuple[str, str]] = collections.Counter()
    for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]:
        about = event.get("args", {})
        if about.get("hlo_op") == event.get("name") and "hlo_module" in about:
            program = about["hlo_module"]
            if kind := kinds[program].get(event["name"]) if program in kinds else REST:
                seconds[PROGRAMS.get(program, "Optimizer and casts"), kind] += event["dur"] / 1e6
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="short")
    job = trainers.job_for(WORKLOADS[parser.parse_args().workload], steps=2)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={folder}/dump"
        run = trainers.run_jgrpo(job, folder, program=[*trainers.TRAIN, "--config.profile.step=2"])
        (trace,) = folder.rglob("perfetto_trace.json.gz")
        seconds = seconds_by_kind(trace, folder / "dump")

    print(f"\nA step of {run.median('time/step'):.1f} s; operations sum to {seconds.total():.1f} s")
    print("| Program |", " | ".join(KINDS), "|\n" + "|---" * 4 + "|")
    for program in dict.fromkeys(program for program, _ in seconds):
        shares = (f"{seconds[program, kind] / seconds.total():.1%}" for kind in KINDS)
        print(f"| {program} |", " | ".join(shares), "|")


if __name__ == "__main__":
    main()
