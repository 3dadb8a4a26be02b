"""The command line of a comparison: flags that all runs share, and then each variant's own."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jgrpo.config.flags import TRAINERS, local_workdir, parse_config
from jgrpo.config.keys import flatten
from jgrpo.config.recorded import settings_of
from jgrpo.system import InputError

_DESCRIPTION = (
    "Train each variant with each seed, one run after another, and write a report of their means. "
    "The same command again resumes."
)
_ONE_RUN_ONLY = {
    "seed": "use --seeds",
    "checkpoint.dir": "each run keeps its checkpoints in its own folder",
    "hosts.coordinator": "a comparison runs on one host",
}


class Variant(NamedTuple):
    name: str
    flags: list[str]  # For the trainer: the shared flags, and then its own.
    settings: dict[str, Any]  # What those flags amount to, by dotted key.
    files: list[str]  # The user's Python files that the settings name.


class Comparison(NamedTuple):
    folder: Path
    trainer: str
    variants: list[Variant]
    seeds: list[int]
    metric: str


def parse_comparison(argv: Sequence[str] | None) -> Comparison:
    """Checks every variant's flags, so that a mistake in the last shows before the first runs."""
    shared, *parts = _split(sys.argv[1:] if argv is None else argv)
    own, shared = _parser().parse_known_args(shared)
    folder = local_workdir(own.workdir, "--workdir")
    if not parts:
        raise InputError("give at least one --variant=NAME, followed by that variant's flags")
    variants: dict[str, Variant] = {}
    for name, *flags in parts:
        if not re.fullmatch(r"\w[\w.=+-]{0,99}", name) or name.lower() in variants:
            raise InputError(
                f"each --variant needs a name of its own, of letters, digits and _.=+-, unlike "
                f"{name!r}; its flags follow it as separate arguments"
            )
        try:
            variant = _variant(name, shared, flags, own.trainer)
        except InputError as error:
            raise InputError(f"variant {name}: {error}") from error
        if twin := next((v for v in variants.values() if v.settings == variant.settings), None):
            raise InputError(f"variants {twin.name} and {name} have the same settings")
        variants[name.lower()] = variant
    return Comparison(folder, own.trainer, [*variants.values()], _seeds(own.seeds), own.metric)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jgrpo.compare",
        usage="%(prog)s --workdir=DIR [SHARED FLAGS] --variant=NAME [ITS FLAGS] --variant=NAME ...",
        description=_DESCRIPTION,
        epilog="The other flags are the trainer's: --config and --config.KEY=VALUE.",
        allow_abbrev=False,
    )
    parser.add_argument("--workdir", help="the folder for the runs and the report")
    parser.add_argument("--seeds", default="0,1,2", help="with commas (default: %(default)s)")
    parser.add_argument(
        "--trainer", choices=TRAINERS, default="train", help="the command (default: %(default)s)"
    )
    parser.add_argument(
        "--metric", default="", help="for the table (default: eval/accuracy, if the runs have it)"
    )
    return parser


def _split(arguments: Sequence[str]) -> list[list[str]]:
    """Cuts the arguments at each `--variant`. Every part but the first starts with a name."""
    parts: list[list[str]] = [[]]
    rest = iter(arguments)
    for argument in rest:
        flag, equals, name = argument.partition("=")
        if flag == "--variant":
            parts.append([name if equals else next(rest, "")])
        else:
            parts[-1].append(argument)
    return parts


def _variant(name: str, shared: list[str], own: list[str], trainer: str) -> Variant:
    if _parser().parse_known_args(own)[1] != own:
        raise InputError("--workdir, --seeds, --trainer and --metric go before the first --variant")
    flags = [*shared, *own]
    config, _ = parse_config(flags, command=trainer, description=_DESCRIPTION)
    settings = flatten(settings_of(config)) | {"--trainer": trainer}
    for key, reason in _ONE_RUN_ONLY.items():
        if settings[key]:
            raise InputError(f"{key} cannot be set; {reason}")
    functions = [config.loss.function, config.loss.estimator, config.optimizer.function]
    functions += [*config.reward.functions, *config.tools.parsed, *config.callback_functions]
    named = [*(str(f.target) for f in functions if not f.is_built_in), *config.data.transform]
    return Variant(name, flags, settings, sorted({spec.rpartition(":")[0] for spec in named}))


def _seeds(text: str) -> list[int]:
    seeds = [int(part) if part.strip().isdecimal() else -1 for part in text.split(",")]
    if len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
        raise InputError(f"--seeds must be different whole numbers, such as 0,1,2, not {text!r}")
    return seeds
