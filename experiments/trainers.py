"""The trainers that are compared: how each is installed, and how it is given a job."""

import json
import subprocess
import sys
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import transformers
import workload
from measure import Measurement, Until, measure
from peer import Job

from jgrpo.batching.trees import common_start
from jgrpo.system import runtime

HERE = Path(__file__).resolve().parent
PEERS = {"TRL": ["trl==1.20.0", "torch==2.13.0"], "Tunix": ["google-tunix==0.1.7"]}
LAYER_WEIGHTS, HEAD_WEIGHTS = 106.2e6, 28.3e6  # Parameter counts of `workload.MODEL`.
TRAIN = (sys.executable, "-m", "jgrpo.train")
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Gives the other trainers the malloc settings that jgrpo uses: freed memory stays with the process.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def product_dtype() -> str:
    return runtime.compute_dtype("auto", jax.devices("cpu")[0]).name


def job_for(load: workload.Workload, steps: int) -> Job:
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.MODEL)
    rows = workload.problems(tokenizer, load, steps * load.prompts)
    sizes = steps, load.prompts, load.new_tokens
    return Job(rows, *sizes, product_dtype(), {"workload:reward": 1.0}, load.microbatch)


def least_flops(job: Job, generated: float) -> float:
    """Returns the fewest FLOPs that a step needs for its matmuls with weights.

    Sampling counts as one forward pass and training as three. Each prompt is counted once, and so
    is the start that all of them share.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.MODEL)
    chats = [row["prompt"] for row in job.rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    repeated = (job.prompts - 1) * common_start(np.array(min(prompts)), np.array(max(prompts)))
    tokens = sum(map(len, prompts)) / job.steps - repeated + generated
    return 8 * (LAYER_WEIGHTS * tokens + HEAD_WEIGHTS * generated)


def install(name: str, parent: Path) -> Path:
    """Installs another trainer in a separate virtual environment, and returns its Python."""
    folder = parent / f".venv-{name.lower()}"
    if not folder.exists():
        venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[name]], check=True)
    return python


def run_peer(
    name: str, python: Path, job: Job, cache: Path, until: Until | None = None
) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "job.json"
        file.write_text(json.dumps(job._asdict()))
        command = [python, HERE / f"{name.lower()}_step.py", f"--job={file}"]
        return run(command, cache, until, **ALLOCATOR)


def _flags_for(job: Job, folder: Path) -> list[str]:
    """Returns jgrpo's flags for a job, and writes its rows to `folder`."""

    def saved(rows: list[dict], name: str) -> Path:
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder / name

    rewards = [
        f"{HERE / name.replace(':', '.py:')}:weight={weight}"
        for name, weight in job.rewards.items()
    ]
    settings = {
        "seed": job.seed,
        "num_steps": job.steps,
        "model.name": workload.MODEL,
        "data.train": saved(job.rows, "rows.jsonl"),
        "data.max_prompt_tokens": 1024,
        "reward.function": " + ".join(rewards),
        "rollout.prompts_per_step": job.prompts,
        "rollout.group_size": workload.GROUP_SIZE,
        "rollout.max_new_tokens": job.new_tokens,
        "optimizer.learning_rate": job.learning_rate,
        "optimizer.schedule": job.schedule,
    }
    if job.held_out:
        settings |= {"data.eval": saved(job.held_out, "eval.jsonl"), "eval.every": job.eval_every}
    return [f"--config.{key}={value}" for key, value in settings.items()]


def run_jgrpo(
    job: Job,
    cache: Path,
    until: Until | None = None,
    program: Sequence[str | Path] = TRAIN,
    keys: Sequence[str] = ("stream.filter_equal_rewards=false",),
) -> Measurement:
    """Runs a job with jgrpo's defaults and `keys`. Unless those are given, no group is filtered."""
    cache.mkdir(parents=True, exist_ok=True)
    flags = [*_flags_for(job, cache), *(f"--config.{key}" for key in keys)]
    return run([*program, *flags], cache, until)


def run(command: list, cache: Path, until: Until | None = None, **environment: str) -> Measurement:
    """Measures a command, keeping its compile cache and a new workdir under `cache`."""
    environment |= ENVIRONMENT | {"JAX_COMPILATION_CACHE_DIR": str(cache / "jax")}
    return measure(command, Path(tempfile.mkdtemp(dir=cache)) / "run", until, **environment)
