"""Writes reference.md from the schema: `python docs/reference.py`."""

import itertools
from pathlib import Path

from jgrpo.algorithms.methods import METHODS
from jgrpo.config.keys import Key
from jgrpo.config.schema import KEYS

_HEAD = """\
# Keys

Every key, with its value in the `base` preset. Set one as `--config.KEY=VALUE`, in a
[config file](configuration.md#presets-and-files) or in [`jgrpo.fit`](python.md).
`python docs/reference.py` writes this page from the code.
"""
_KINDS = {int: "whole number", float: "number", bool: "true, false", tuple: "texts"}


def _row(key: Key) -> str:
    bounds = (f"{name.replace('_', ' ')} {bound:,}" for name, bound in key.bounds.items())
    values = [f"`{choice}`" for choice in key.choices] or [_KINDS.get(key.type, "text"), *bounds]
    values += ["a function"] * (key.type is object and bool(key.choices))
    default = str(key.default).lower() if key.type is bool else key.default
    default = "unset" if default in (None, "", ()) else f"`{default}`"
    meaning = "".join(f"\\{letter}" if letter in "|<*" else letter for letter in key.help)
    return f"| `{key.path}` | {default} | {', '.join(values)} | {meaning} |"


def _methods() -> list[str]:
    keys = "clip_low", "clip_high", "denominator", "advantages"
    rows = [["`loss.kind`", *(f"`{key}`" for key in keys), "Method"], ["---"] * 6]
    for name, method in METHODS.items():
        rows.append([f"`{name}`", *(str(getattr(method, key)) for key in keys), method.summary])
    return ["## Methods\n", *(f"| {' | '.join(row)} |" for row in rows), ""]


def render() -> str:
    parts = [_HEAD]
    for section, keys in itertools.groupby(KEYS.values(), lambda k: k.path.rpartition(".")[0]):
        parts += [f"## {section}\n"] * bool(section)
        parts += ["| Key | Default | Values | Meaning |\n|---|---|---|---|", *map(_row, keys), ""]
    return "\n".join(parts + _methods())


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render())
