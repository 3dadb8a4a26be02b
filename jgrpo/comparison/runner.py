"""Training a comparison's runs, each in a process of its own, and reporting after each."""

import contextlib
import hashlib
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from jgrpo.comparison.variants import Comparison, Variant
from jgrpo.reporting.comparison import write_comparison
from jgrpo.system import InputError, RunError, interrupts, os_errors_as
from jgrpo.system.processes import guard
from jgrpo.system.terminal import printable
from jgrpo.workdir.comparison import Ledger, run_name
from jgrpo.workdir.folder import is_workdir, lock

_LENGTH_KEYS = {"num_steps", "num_epochs"}  # A change of these continues the finished runs.
_REFUSED = 2  # A trainer's exit status for a mistake in its input.


def complete(comparison: Comparison) -> None:
    """Trains seed by seed, so that an early report has every variant. A failure stops no other."""
    folder, variants = comparison.folder, comparison.variants
    if is_workdir(folder):
        raise InputError(f"{folder} is the workdir of one run; choose another --workdir")
    with lock(folder):
        ledger = Ledger.read(folder)
        ledger.variants, ledger.seeds = [v.name for v in variants], comparison.seeds
        ledger.metric = comparison.metric
        runs = [(v, seed) for seed in comparison.seeds for v in variants]
        waiting = [run for run in runs if not _is_finished(ledger, *run)]
        ledger.write()
        failures: dict[str, int] = {}
        refused: set[str] = set()
        for number, (variant, seed) in enumerate(waiting, 1):
            if variant.name in refused:  # Its other seeds would meet the same mistake.
                continue
            name, description = run_name(variant.name, seed), _description(variant)
            print(f"\n== {name}: run {number} of {len(waiting)} ==", flush=True)
            ledger.note(name, description, is_finished=False)
            if status := _train(comparison, variant, seed):
                failures[name] = status
                refused.update([variant.name] * (status == _REFUSED))
                continue
            ledger.note(name, description, is_finished=True)
            write_comparison(folder, None)
        if any(map(ledger.finished, ledger.variants)):
            print(f"\n{write_comparison(folder, None)}")
    if failures:
        kind = InputError if set(failures.values()) == {_REFUSED} else RunError
        raise kind(f"these runs failed, for the reasons above: {', '.join(failures)}")


def _description(variant: Variant) -> dict[str, Any]:
    """What the ledger keeps of a variant, to notice a later change."""
    hashes = {}
    for file in variant.files:
        with os_errors_as(InputError, f"variant {variant.name}: cannot read {file}"):
            hashes[file] = hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()
    return {"settings": variant.settings, "code_sha256": hashes}


def _is_finished(ledger: Ledger, variant: Variant, seed: int) -> bool:
    """Raises if the run has trained with other settings, which the report would misattribute."""
    name, now = run_name(variant.name, seed), _description(variant)
    run = ledger.runs.get(name)
    if not run or not (ledger.folder / name).exists():
        return False
    before = run["settings"]
    changed = [key for key, value in now["settings"].items() if before.get(key, value) != value]
    has_trained = run["is_finished"] or any((ledger.folder / name).glob("checkpoints/*/progress"))
    # A decaying rate depends on the length, so a continued run would differ from a longer one.
    allowed = _LENGTH_KEYS if before["optimizer.schedule"] == "constant" else ()
    if has_trained and (key := next((k for k in changed if k not in allowed), None)):
        raise InputError(
            f"{ledger.folder / name} was trained with {key}={before[key]!r}, and its variant now "
            f"has {now['settings'][key]!r}; give the variant a new name, or remove its runs"
        )
    for file, digest in now["code_sha256"].items():
        if has_trained and run["code_sha256"].get(file) != digest:
            print(printable(f"warning: {file} has changed since {name} ran"), file=sys.stderr)
    run["is_finished"] &= not changed
    return run["is_finished"]


def _train(comparison: Comparison, variant: Variant, seed: int) -> int:
    """Returns the trainer's exit status. A signal is passed on, so that the run can save."""
    workdir = comparison.folder / run_name(variant.name, seed)
    command = [sys.executable, "-m", f"jgrpo.{comparison.trainer}", *variant.flags]
    command += f"--workdir={workdir}", f"--config.seed={seed}"
    # In its own session, or Ctrl-C would reach it twice and abandon its save.
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    with guard(process.pid), interrupts.watching():
        try:
            while process.poll() is None:
                interrupts.check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
        except interrupts.Stopped:
            process.send_signal(signal.SIGTERM)
            process.wait()
            raise
    return process.returncode
