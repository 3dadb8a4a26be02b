"""`python -m jgrpo.export`: write a run's checkpoint as a Hugging Face folder."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from jgrpo.config.flags import parse_step
from jgrpo.config.keys import keys_of
from jgrpo.config.sections.outputs import ExportConfig
from jgrpo.system.errors import exit_on_error
from jgrpo.training.process import prepared


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jgrpo.export",
        description="Write a checkpoint as a Hugging Face folder, with its tokenizer.",
    )
    parser.add_argument("--workdir", type=Path, required=True, help="the run's folder")
    parser.add_argument("--step", help="a checkpoint's step, or best (default: the newest)")
    parser.add_argument("--output", type=Path, help="a new folder (default: WORKDIR/export-STEP)")
    for key in keys_of(ExportConfig):
        parser.add_argument(
            f"--{key.path}", choices=key.choices, default=key.default, help=key.help
        )
    given = parser.parse_args(argv)
    with exit_on_error(), prepared(None):
        from jgrpo.training.weights.export import export_checkpoint

        settings = ExportConfig(given.dtype, given.format)
        export_checkpoint(given.workdir, parse_step(given.step), given.output, settings)


if __name__ == "__main__":
    main()
