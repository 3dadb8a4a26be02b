"""`python -m jgrpo.sft`: fine-tune a model on given replies, or resume."""

from collections.abc import Sequence

from jgrpo.training.process import run_training


def main(argv: Sequence[str] | None = None) -> None:
    run_training("sft", "sft", argv)


if __name__ == "__main__":
    main()
