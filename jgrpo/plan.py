"""`python -m jgrpo.plan`: estimate a run's memory and time, without its weights or devices."""

from collections.abc import Sequence

from jgrpo.config.flags import parse_config
from jgrpo.system.errors import exit_on_error
from jgrpo.training.process import prepared


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_error():
        config, arguments = parse_config(
            argv,
            command="plan",
            description="Estimate each device's memory, and the least time of each phase, for a "
            "run with the same flags. The exit status is 1 if the run does not fit.",
            topology="GPUs such as t4, l4, a100, a100-80gb or h100:8, or a TPU slice such as "
            "v5e-8 or v6e:4x4 (default: the devices here)",
        )
        with prepared(config if arguments.topology is None else None):
            from jgrpo.diagnostics.memory_plan import show_memory_plan

            fits = show_memory_plan(config, arguments.topology)
        if not fits:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
