"""Measures accuracy against wall time on the quickstart's task, for several `stream` settings."""

import argparse
import itertools
import statistics

from measure import Measurement
from quickstart import run

ASYNCHRONOUS = ["stream.async_steps=1", "stream.inflight_updates"]
STREAMS = {
    "Synchronous": [],
    "Asynchronous": ASYNCHRONOUS,
    "Active sampling with exclusion": [
        *ASYNCHRONOUS,
        "stream.active_sampling",
        "stream.no_resampling_pass_rate=0.75",
    ],
}
# Few enough problems that the run takes several epochs, since exclusion only affects later epochs.
DATA = "data.train=gym:chain_sum:min_terms=2,max_terms=2,min_digits=2,max_digits=2,size=96"


def cells(result: Measurement) -> list[str]:
    steps = result.metrics[1:]
    seconds = itertools.accumulate(line["time/step"] for line in steps)
    curve = [
        f"{line['eval/accuracy']:.1%} at {elapsed:.0f} s"
        for line, elapsed in zip(steps, seconds, strict=True)
        if "eval/accuracy" in line
    ]
    counts = [
        sum(line[f"groups/{name}"] for line in steps)
        for name in ("trained", "filtered", "excluded")
    ]
    staleness = statistics.fmean(line["staleness/mean"] for line in steps)
    return [*curve, " / ".join(map(str, counts)), f"{staleness:.2f}", f"{result.seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    rows = []
    for seed, name in itertools.product(parser.parse_args().seeds, STREAMS):
        result = run(*(f"--config.{setting}" for setting in (DATA, f"seed={seed}", *STREAMS[name])))
        rows.append([name, str(seed), f"{result.metrics[0]['eval/accuracy']:.1%}", *cells(result)])
        print(f"peak: {result.peak_gib:.1f} GiB", flush=True)
    header = ["Stream", "Seed", "Before", "Step 4", "Step 8", "Step 12"]
    header += ["Groups trained / filtered / excluded", "Staleness", "Whole run, s"]
    for row in [
        header,
        ["---"] * len(header),
        *sorted(rows, key=lambda r: list(STREAMS).index(r[0])),
    ]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
