"""What `python -m jgrpo.export` does: load a checkpoint on the CPU, and write it as a model."""

from pathlib import Path

import jax

from jgrpo.config.inference import EXPORT_KEYS
from jgrpo.config.sections.outputs import ExportConfig
from jgrpo.system import InputError, RunError, log
from jgrpo.training.weights.origins import Checkpoint
from jgrpo.training.weights.snapshot import check_export
from jgrpo.workdir.kept import Step


def export_checkpoint(
    workdir: Path, step: Step, output: Path | None, settings: ExportConfig
) -> None:
    checkpoint = Checkpoint({}, EXPORT_KEYS, workdir, step)
    setup = checkpoint.setup(jax.local_devices()[:1])
    output = output or workdir / f"export-{checkpoint.step}"
    check_export(setup, settings, output)
    snapshot = (checkpoint.load if settings.format == "model" else checkpoint.load_trained)(setup)
    try:
        snapshot.export(settings, output.resolve())
    except RunError as error:  # The user chose this folder, so it counts as a mistake in the input.
        raise InputError(str(error)) from error
    log.info("the %s after step %d is in %s", settings.format, checkpoint.step, output)
