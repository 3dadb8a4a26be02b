"""Files, flags and helpers for whole runs of a tiny model, which learns to answer 7."""

import json
import random
import subprocess
import sys
import time

import psutil

REWARDS = """
def sevens(completions, **_):
    return [text.count("7") / max(len(text), 1) for text in completions]

def constant(completions, **_):
    return [0.1] * len(completions)

def none(completions, **_):
    return [None] * len(completions)

def huge(completions, **_):
    return [1e17] * len(completions)

def telling(completions, trainer_state, log_metric, log_extra, **_):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("seen", [[text, trainer_state.is_evaluation] for text in completions])
    return sevens(completions)

def some(completions, **_):
    return [None, *range(len(completions) - 1)]

def has_seven(completions, **_):
    return [float("7" in text) for text in completions]

def coin(completions, **_):
    import random
    is_flat = random.random() < 0.4
    return [0 if is_flat else random.random() for _ in completions]

def malformed_later(completions, calls=[], **_):
    calls.append(1)
    return sevens(completions) if len(calls) < 15 else "oops"

def stuck(**_):
    import re, subprocess
    subprocess.Popen("sleep 1; echo stuck; sleep 1000", shell=True)
    re.match("(a+)+$", "a" * 99 + "b")  # It holds the GIL.

def hangs_later(completions, calls=[], **_):
    import time
    calls.append(1)
    time.sleep(1000 * (len(calls) > 12))
    return sevens(completions)
"""

MODES = {
    "synchronous": ["stream.async_steps=0"],
    "asynchronous": ["stream.async_steps=2"],
    "in flight": ["stream.async_steps=2", "stream.inflight_updates"],
}
# Turns on, all at once, the features whose state a resume has to restore.
EVERYTHING = [
    "stream.active_sampling",
    "stream.no_resampling_pass_rate=0.75",
    "loss.kl_coef=0.05",
    "optimizer.schedule=linear",
    "optimizer.learning_rate=2e-4",
    "rollout.slots=12",
    "eval.every=5",
    "checkpoint.every=2",
]


def chat(n):
    """A conversation of one or two exchanges, which ends in the answer 7."""
    texts = [f"{n}+1=", f"{n + 1}"] * (n % 2) + [f"{n}+{'1' * (n % 7)}=", "7"]
    return [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(texts)]


def write_files(folder):
    for name, numbers in [("train", range(10)), ("eval", range(10, 16)), ("many", range(60))]:
        rows = [{"prompt": f"{n}+{'1' * (n % 7)}=", "answer": "7"} for n in numbers]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, numbers in [("chats", range(14)), ("other_chats", range(14, 19))]:
        rows = [{"messages": chat(n), "answer": "7"} for n in numbers]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)
    return folder


def on_mesh(shape):
    return map("mesh.{}={}".format, ("data", "fsdp", "tensor"), shape.split("x"))


def flags(model, files, folder, *more, reward="sevens", mesh="1x1x1"):
    # A repeated flag adds a reward function, so drop the default one.
    if any(setting.startswith("reward.function=") for setting in more):
        reward = ""
    settings = [
        f"model.name={model}",
        "model.dtype=float32",
        f"data.train={files}/train.jsonl",
        f"data.eval={files}/eval.jsonl",
        f"reward.function={files}/rewards.py:{reward}" if reward else "reward.function=",
        "rollout.prompts_per_step=4",
        "rollout.max_new_tokens=8",
        "trainer.pack_length=64",
        "optimizer.learning_rate=1e-2",
        *(on_mesh(mesh) if mesh else ()),
        *more,
    ]
    return [f"--workdir={folder}", *(f"--config.{setting}" for setting in settings)]


def sft_flags(model, folder, train, *more, mesh="1x1x1"):
    settings = [f"model.name={model}", "model.dtype=float32", f"data.train={train}"]
    settings += "sft.batch_size=4", "trainer.pack_length=64", "optimizer.learning_rate=1e-2"
    settings += *(on_mesh(mesh) if mesh else ()), *more
    return [f"--workdir={folder}", *(f"--config.{setting}" for setting in settings)]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def outcome(folder):
    """Returns a run's metrics without timings, its traces, and its exported weights."""
    metrics = [
        {name: value for name, value in line.items() if not name.startswith("time/")}
        for line in lines(folder / "metrics.jsonl")
    ]
    traces = [
        trace for path in folder.glob("traces/run_rollouts_*0.jsonl") for trace in lines(path)
    ]
    (weights,) = folder.glob("export/*.safetensors")
    return metrics, traces, weights.read_bytes()


def launch(arguments, *, module="jgrpo.train", **options):
    command = [sys.executable, "-m", module, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen(command, start_new_session=True, **pipes, **options)


def read_until(process, *starts):
    output = ""
    for line in process.stdout:
        output += line
        if line.startswith(starts):
            return output
    raise AssertionError(f"the run ended before it printed {starts}: {output}")


def finish(process):
    """Waits for a process and all its children, and returns its status and remaining output."""
    # The children share its output pipe, which closes only when the last of them exits.
    output, _ = process.communicate(timeout=600)
    return process.returncode, output


def kill_and_resume(arguments, workdir, kills, seed, *, pause=0.3):
    """Kills a run `kills` times with SIGKILL, resuming it each time, and then lets it finish.

    Every other kill is timed to land during a checkpoint save.

    Returns:
      For each kill, whether it left a checkpoint half written.
    """
    rng, in_a_save = random.Random(seed), []

    def is_saving():
        return any((workdir / "checkpoints").glob("*tmp*"))

    for kill in range(kills):
        with launch(arguments) as process:
            read_until(process, "step ")
            time.sleep(rng.uniform(0, pause))
            while kill % 2 and not is_saving() and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, pause / 10))
            process.kill()
            status, output = finish(process)
        assert status == -9, f"the run ended before kill {kill}: {output}"
        in_a_save.append(is_saving())
    status, output = finish(launch(arguments))
    assert status == 0, output
    return in_a_save
