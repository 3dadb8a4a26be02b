"""`python -m jgrpo.export`: write a run's checkpoint as a Hugging Face folder."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from jgrpo.errors import InputError, exit_on_error


def _export(workdir: Path, step: int | None, output: Path | None, dtype: str) -> None:
    # Imported only now, so that help and mistakes in the flags come at once.
    from jgrpo import runtime

    runtime.configure_process()
    from jgrpo.models.architecture import read_architecture
    from jgrpo.models.decoder import Decoder
    from jgrpo.models.hub import model_folder
    from jgrpo.models.tokenizer import Tokenizer
    from jgrpo.models.weights import export_model, param_shapes
    from jgrpo.training.checkpoints import Checkpoints, checkpoint_folder
    from jgrpo.training.workdir import recorded_checkpoint_dir

    folder = checkpoint_folder(workdir, recorded_checkpoint_dir(workdir))
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        steps = checkpoints.steps()
        if not steps:
            raise InputError(f"{workdir} has no checkpoint")
        step = steps[-1] if step is None else step
        if step not in steps:
            raise InputError(f"{workdir} has no checkpoint of step {step}, only of {steps}")
        output = output or workdir / f"export-{step}"
        if output.exists() and (output.is_file() or any(output.iterdir())):
            raise InputError(f"{output} is in use; remove it, or choose another --output")
        progress = checkpoints.progress(step)
        trust = progress["config"]["model"].get("trust_remote_code", False)
        source = model_folder(progress["model"], code=trust)
        shapes = param_shapes(Decoder(read_architecture(source)))
        params = checkpoints.params(step, shapes, runtime.replicated(runtime.make_mesh()))
    tokenizer = Tokenizer(source, trust_remote_code=trust)
    tokenizer.use_template(progress.get("chat_template"))
    try:
        export_model(params, source, output.resolve(), dtype, tokenizer=tokenizer)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    print(f"the model after step {step} is in {output}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jgrpo.export",
        description="Write a checkpoint as a Hugging Face folder, with its tokenizer.",
    )
    parser.add_argument("--workdir", type=Path, required=True, help="the run's folder")
    parser.add_argument("--step", type=int, help="which checkpoint (default: the newest)")
    parser.add_argument("--output", type=Path, help="a new folder (default: WORKDIR/export-STEP)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    with exit_on_error():
        _export(**vars(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
