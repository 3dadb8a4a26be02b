"""The command line of a run: `--config`, `--workdir` and `--config.KEY=VALUE`."""

import argparse
import ast
import contextlib
import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Literal

from absl import flags
from ml_collections import ConfigDict, config_flags

from jgrpo.config.keys import flatten, to_config_dict, unknown_key
from jgrpo.config.presets import PRESETS, preset
from jgrpo.config.schema import KEYS, Config, make_config
from jgrpo.config.validation import validate
from jgrpo.system import InputError, log
from jgrpo.system.userfiles import describe, load_function

TRAINERS = {
    "train": "Train a language model with GRPO.",
    "sft": "Fine-tune a language model on given replies; see the keys of sft.",
    "jeton.train": "Distil written reasoning into jetons; see the keys of jeton.",
}


def parse_flags(argv: Sequence[str] | None, command: str = "train") -> tuple[Config, Path]:
    """Returns the validated config and the workdir of a training command."""
    description = f"{TRAINERS[command]} The same command again resumes."
    config, arguments = parse_config(argv, command=command, description=description)
    return config, local_workdir(arguments.workdir, "--workdir")


def local_workdir(given: str | Path | None, name: str) -> Path:
    if not given:
        raise InputError(f"set {name} to the folder for this run's files")
    if "://" in str(given):
        raise InputError(f"{name} must be a local folder; for {given}, see checkpoint.dir")
    return Path(given).expanduser()


def parse_step(text: str | None, name: str = "--step") -> int | Literal["best"] | None:
    """Reads the choice of a checkpoint. None stands for the newest."""
    if not text:
        return None
    if text == "best":
        return "best"
    try:
        return int(text)
    except ValueError:
        raise InputError(f"{name} must be a whole number or best, not {text!r}") from None


def parse_config(
    argv: Sequence[str] | None, *, command: str, description: str, **more_flags: str
) -> tuple[Config, argparse.Namespace]:
    """Returns the validated config and the other flags. `more_flags` maps names to help texts."""
    settings, _, arguments = read_flags(argv, command, description, more_flags)
    config = make_config(settings)
    validate(config, trainer=command if command in TRAINERS else "train")
    return config, arguments


def read_flags(
    argv: Sequence[str] | None, command: str, description: str, more_flags: Mapping[str, str]
) -> tuple[ConfigDict, list[str], argparse.Namespace]:
    """Returns the settings, the keys that flags have set, and the other flags."""
    parser = argparse.ArgumentParser(
        prog=f"python -m jgrpo.{command}",
        usage="%(prog)s [--config=PRESET|FILE.py] [--workdir=DIR] [--config.KEY=VALUE ...]",
        description=description,
        epilog=_key_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", default="base", help=f"{', '.join(PRESETS)}, or a file with get_config()"
    )
    for name, text in {"workdir": "the folder for all that a run writes", **more_flags}.items():
        parser.add_argument(f"--{name}", help=text)
    arguments, overrides = parser.parse_known_args(argv)

    settings = starting_point(arguments.config)
    return settings, _override(settings, overrides), arguments


def _key_help() -> str:
    lines = ["keys, with the base preset's values:"]
    for leaf in KEYS.values():
        choices = f"  ({' | '.join(leaf.choices)})" if leaf.choices else ""
        value = "(unset)" if leaf.default in (None, "", ()) else leaf.default
        lines.append(f"  --config.{leaf.path}={value}{choices}")
        lines += textwrap.wrap(leaf.help, 96, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def starting_point(name: str) -> ConfigDict:
    """Returns the settings of a preset, or of a Python file's `get_config()`."""
    if not name.endswith(".py"):
        return preset(name)
    get_config = load_function(Path(name), "get_config")
    try:
        settings = get_config()
    except Exception as error:
        raise InputError(describe(error, Path(name))) from error
    if not isinstance(settings, ConfigDict | dict):
        raise InputError(f"get_config() in {name} must return a ConfigDict, not {settings!r}")
    return to_config_dict(Config, flatten(settings))


def _override(settings: ConfigDict, arguments: Sequence[str]) -> list[str]:
    """Applies `--config.KEY=VALUE` arguments in place, and returns their keys."""
    known = flatten(settings)
    objects = {leaf.path for leaf in KEYS.values() if leaf.type is object}
    argv, paths = ["jgrpo"], []
    earlier: dict[str, str] = {}  # The value so far of each key in `objects`.
    for argument in _with_values(arguments, objects):
        flag, equals, value = argument.partition("=")
        _, is_key, path = flag.partition("config.") if flag.startswith("-") else ("", "", "")
        if flag.startswith("--") and not is_key:
            example = flag[2:] if flag[2:] in known else "KEY"
            raise InputError(f"unknown flag {flag}; keys are set as --config.{example}=VALUE")
        if is_key and path not in known:
            raise unknown_key(Config, path)
        if path in ("num_steps", "num_epochs"):  # A length in a flag replaces the preset's.
            settings.num_steps = settings.num_epochs = None
        if path in objects:  # These keys take any object in a file, but only text in a flag.
            section, _, name = path.rpartition(".")
            parent = settings[section] if section else settings
            del parent[name]
            parent[name] = ""
            earlier[path] = _repeated(path, earlier.get(path, ""), value)
            argument = f"{flag}={earlier[path]}" if equals else argument
        if isinstance(known.get(path), tuple) and equals:
            argument = f"{flag}={_strings(value)!r}"
        argv.append(argument)
        paths += [path] * bool(is_key)

    registry = flags.FlagValues()
    config_flags.DEFINE_config_dict("config", settings, flag_values=registry, sys_argv=argv)
    try:
        _, *stray = registry(argv)
    except (flags.Error, TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    if stray:
        raise InputError(f"unexpected argument {stray[0]!r}; quote a value that holds spaces")
    return paths


def _with_values(arguments: Sequence[str], keys: Set[str]) -> Iterator[str]:
    """Joins `--config.KEY VALUE` into `--config.KEY=VALUE`, for the keys in `keys`."""
    rest = iter(arguments)
    for argument in rest:
        is_bare = argument.startswith("-") and argument.lstrip("-").removeprefix("config.") in keys
        yield "=".join([argument, *itertools.islice(rest, int(is_bare))])


def _repeated(path: str, earlier: str, value: str) -> str:
    """Merges a repeated flag's `value` into the `earlier` one, with ` + ` between functions.

    A function that is given again replaces its earlier entry, and a key that takes no such list
    is replaced whole. An empty value clears the key.
    """

    def identity(part: str) -> str:
        """Strips a function's options, or a tool's file: the model sees only its name."""
        return re.sub(r":\w+\s*=.*" if path != "tools.functions" else ".*:", "", part).strip()

    if not (earlier and value) or KEYS[path].choices:
        return value
    parts, new = earlier.split(" + "), value.split(" + ")
    kept = [part for part in parts if identity(part) not in map(identity, new)]
    if path.startswith("data."):
        kept = []
    if lost := [part for part in parts if part not in kept + new]:
        log.warning("%s is given again, and %s replaces %s", path, value, " + ".join(lost))
    return " + ".join(kept + new)


def _strings(value: str) -> tuple | str:
    """Parses a Python tuple or list. Any other value stays text, even if it looks like code."""
    with contextlib.suppress(ValueError, SyntaxError):
        if isinstance(parsed := ast.literal_eval(value), tuple | list):
            return tuple(parsed)
    return value
