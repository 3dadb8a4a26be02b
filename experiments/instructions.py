"""Measures what `--config=instructions` gained and lost: the tables of docs/instructions.md.

It needs IFEval's prompts and finished workdirs. Each measurement is kept under `--output` and not
made again, so the script can be interrupted.
"""

import argparse
import functools
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

import jgrpo
from jgrpo.data import Group, Sample, pack
from jgrpo.data.instructions.constraints import KINDS
from jgrpo.reporting.instructions import MODES
from jgrpo.workdir.lines import read_metrics

UNTRAINED = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
# Ordinary requests, without constraints.
CHAT = """\
Why is the sky blue?
How do I boil an egg?
What is the difference between a virus and a bacterium?
Write a Python function that reverses a string.
I can't fall asleep. Any advice?
Who wrote Pride and Prejudice, and what is it about?
Explain compound interest to a teenager.
What should I see on a weekend in Rome?
How does a refrigerator work?
Draft a note to my landlord about a leaking tap.
What caused the First World War?
Is it better to rent or to buy a home?
What does the SQL keyword JOIN do?
Suggest a name for a bakery, and say why it fits.
How can I get better at chess?
What is photosynthesis?
My laptop is very slow. What can I try?
Tell me a short story about a lost dog.
What are the rules of tennis, in brief?
How do I prepare for a job interview?
What is the capital of Australia?
Why do we have leap years?
How do I remove a coffee stain from a shirt?
Hello! What can you help me with?
What is a prime number?
Give me an idea for a quick vegetarian dinner.
How do vaccines work?
I had an argument with my best friend. What should I do?
What is the difference between weather and climate?
How do I undo my last commit in git?
Why did the dinosaurs die out?
How should a beginner start running?""".splitlines()


def lines(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))


@functools.cache
def responses(folder: Path) -> list[dict]:
    return lines(folder / "ifeval" / "responses.jsonl")


def evaluate(model: str, folder: Path, *flags: str) -> dict:
    if not (folder / "results.json").exists():
        command = [sys.executable, "-m", "jgrpo.evaluate", *flags, f"--config.model.name={model}"]
        subprocess.run([*command, f"--output={folder}"], check=True)
    return json.loads((folder / "results.json").read_text())


def chat(model: str, folder: Path) -> dict:
    """Returns the model's answers to `CHAT`, and its loss on those of the untrained 360M."""
    if not (path := folder / "chat.json").exists():
        policy = jgrpo.load(model)
        prompts = policy.encode(CHAT)
        own = [group[0] for group in policy.sample(prompts, max_new_tokens=256, temperature=0)]
        tokens = [list(map(int, answer.tokens)) for answer in own]
        is_reference = model == UNTRAINED["360M"]  # The models share a tokenizer.
        targets = tokens if is_reference else chat(UNTRAINED["360M"], folder.parent / "360M")["ids"]
        pairs = zip(prompts, targets, strict=True)
        groups = [Group(prompt, [Sample(ids, [0.0] * len(ids), 1.0)]) for prompt, ids in pairs]
        batches = pack(groups, length=512, rows=policy.mesh.size)
        total = sum(float(policy.logprobs(packs).sum()) for packs in batches)
        loss = -total / sum(map(len, targets))
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"loss": loss, "ids": tokens, "texts": [x.text for x in own]}))
    return json.loads(path.read_text())


def counts(folder: Path, kinds: set[str] | None = None) -> np.ndarray:
    """Returns (obeyed, given) for each prompt and each of IFEval's figures, as [prompts, 4, 2]."""
    rows = []
    for line in responses(folder):
        given = [x for x in line["instructions"] if kinds is None or x["kind"] in kinds]
        obeyed = [sum(x[mode] for x in given) for mode in MODES]
        rows.append([(n == len(given), 1) for n in obeyed] + [(n, len(given)) for n in obeyed])
    return np.array(rows)


def figures(counted: np.ndarray) -> np.ndarray:
    """Returns the four figures and their mean, in percent."""
    obeyed, given = counted.sum(axis=0).T
    return 100 * np.append(obeyed / given, np.mean(obeyed / given))


def gains(after: np.ndarray, before: np.ndarray) -> list[str]:
    """Each figure's difference, with a 95% interval from resampling the same prompts for both."""
    draws = np.random.default_rng(0).integers(len(after), size=(10_000, len(after)))
    resampled = [figures(after[draw]) - figures(before[draw]) for draw in draws]
    bounds = np.percentile(resampled, [2.5, 97.5], axis=0)
    columns = zip(figures(after) - figures(before), *bounds, strict=True)
    return ["{:+.1f} ({:+.1f} to {:+.1f})".format(*column) for column in columns]


def show(headers: list[str], rows: list[list]) -> None:
    print(tabulate(rows, headers, "github", floatfmt=".1f"), end="\n\n")


def show_ifeval(output: Path, seeds: list[str]) -> None:
    counted = {name: counts(output / name) for name in (*UNTRAINED, *seeds)}
    headers = ["Model", *(f"{x}, {mode}" for x in ("Prompt", "Instruction") for mode in MODES)]
    show([*headers, "Mean"], [[name, *figures(x)] for name, x in counted.items()])
    pairs = [(seed, size) for size in UNTRAINED for seed in seeds]
    show([*headers, "Mean"], [[f"{a} - {b}", *gains(counted[a], counted[b])] for a, b in pairs])

    results = json.loads((output / "135M" / "ifeval" / "results.json").read_text())
    every = set(results["instructions"]["kinds"])
    rows = []
    for label, kinds in {"trained": set(KINDS), "left out": every - set(KINDS)}.items():
        for title, chosen in {f"all {label}": kinds, **{x: {x} for x in sorted(kinds)}}.items():
            own = {name: counts(output / name, chosen) for name in counted}
            rows.append([title, own["135M"][:, 2, 1].sum(), *(figures(x)[2] for x in own.values())])
            if chosen is kinds:
                rows[-1] += [gains(own[seed], own["135M"])[2] for seed in seeds]
    show(["Instructions, strict", "Count", *counted, *(f"{x} - 135M" for x in seeds)], rows)


def show_costs(models: dict[str, str], output: Path) -> None:
    rows = []
    for name, model in models.items():
        answers = chat(model, output / name)
        rows.append(
            [name, f"{answers['loss']:.2f}", round(np.mean(list(map(len, answers["ids"]))))]
        )
        for limit in (20, 128):
            flags = "--config=quickstart", f"--config.eval.max_new_tokens={limit}"
            sums = evaluate(model, output / name / f"sums-{limit}", *flags)
            rows[-1].append(f"{sums['accuracy']:.1%}")
    headers = ["Model", "Chat loss", "Chat tokens", "Sums, 20", "Sums, 128"]
    print(tabulate(rows, headers, "github", disable_numparse=[1]), end="\n\n")


def plot(runs: dict[str, Path], path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, workdir in runs.items():
        metrics = list(read_metrics(workdir))
        for axes, key, scale in ((left, "eval/accuracy", 100), (right, "reward/mean", 1)):
            points = [(line["step"], scale * line[key]) for line in metrics if key in line]
            axes.plot(*zip(*points, strict=True), "o-" if axes is left else "-", label=name, lw=1)
    left.set(title="Held-out prompts, greedy", ylabel="every constraint met, %", ylim=(0, 100))
    right.set(title="Training samples", ylabel="guarded reward", ylim=(0, 1))
    left.legend(frameon=False)
    for axes in (left, right):
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="IFEval, as data.eval takes it")
    parser.add_argument("workdirs", type=Path, nargs="+", help="one for each seed, from 0 up")
    parser.add_argument("--output", type=Path, default=Path("runs/instructions-results"))
    parser.add_argument("--plot", type=Path, default=Path("docs/instructions.png"))
    arguments = parser.parse_args()

    runs = {f"seed {i}": workdir for i, workdir in enumerate(arguments.workdirs)}
    models = UNTRAINED | {name: str(workdir / "export") for name, workdir in runs.items()}
    plot(runs, arguments.plot)
    for name, model in models.items():
        flags = f"--config.data.eval={arguments.prompts}", "--config.eval.max_new_tokens=1280"
        evaluate(model, arguments.output / name / "ifeval", *flags)
    show_ifeval(arguments.output, list(runs))
    show_costs(models, arguments.output)
    for name in models:  # The same 50 prompts for each model, for a reader to label.
        drawn = random.Random(0).sample(responses(arguments.output / name), 50)
        chosen = [[x["prompt"], x["response"]] for x in drawn]
        (arguments.output / name / "sample.json").write_text(json.dumps(chosen, indent=1))


if __name__ == "__main__":
    main()
