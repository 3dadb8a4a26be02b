"""Parses `data.train` and `data.eval` into sources: `LOCATION:option=value + LOCATION ...`."""

import collections
import dataclasses
import glob
import math
import os
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from jgrpo.config.validation import is_dataset
from jgrpo.data.options import literal, split_options
from jgrpo.system import InputError

Kind = Literal["files", "hub", "gym", "generated", "traces", "python"]

_SHARED_OPTIONS = "name", "fraction", "count", "prompt_column", "answer_column", "verifier"
_OPTIONS = {
    "files": ("split", "encoding", "delimiter", "decimal"),
    "hub": ("subset", "split", "revision", "streaming"),
    "generated": ("seed", "size"),
    "traces": ("min_reward", "per_prompt"),
}
_FIXED_COLUMNS = "gym", "generated", "traces"
_PREFIXES: dict[str, Kind] = {"gym": "gym", "generated": "generated", "hf": "hub"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DATA_SUFFIX = re.compile(r"(\.(jsonl?|ndjson|[ct]sv|tab|txt|parquet|gz))+$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Source:
    kind: Kind
    location: Any  # A path or pattern, a hub id, a task's name, or the rows themselves.
    name: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # Passed to the reader.
    prompt_column: str = ""
    answer_column: str = ""
    verifier: str = ""
    amount: Fraction | int = Fraction(1)  # A share of the rows, or a count.
    ladder: str = ""  # The curriculum (a "ladder" of levels) that this source is a level of.
    is_named: bool = False  # Whether the user chose `name`.

    @property
    def has_fixed_columns(self) -> bool:
        return self.kind in _FIXED_COLUMNS

    @property
    def level(self) -> int:
        return self.options["curriculum_level"] if self.ladder else 0

    def rows_wanted(self, available: int) -> int:
        return self.amount if isinstance(self.amount, int) else math.floor(self.amount * available)


def parse_sources(given: Any) -> list[Source]:
    """Returns a mixture's sources, uniquely named. Curriculum levels above 0 come last."""
    sources, seen = [], collections.Counter[str]()
    for source in _flatten(given):
        seen[source.name] += 1
        name = source.name if seen[source.name] == 1 else f"{source.name}#{seen[source.name]}"
        sources += _levels(dataclasses.replace(source, name=name))
    return sorted(sources, key=lambda source: source.level > 0)


def _levels(source: Source) -> list[Source]:
    """Expands a task with a curriculum into one source per level. Other sources stay whole."""
    options = dict(source.options)
    if source.kind != "gym" or "curriculum" not in options:
        return [source]
    if type(count := options.pop("curriculum")) is not int or not 2 <= count <= 100:
        raise InputError(f"{source.name}: curriculum is a number of levels from 2, not {count!r}")
    if clash := options.keys() & {"curriculum_level", "experiment"}:
        raise InputError(f"{source.name}: give curriculum or {clash.pop()}, not both")
    return [
        dataclasses.replace(
            source,
            name=f"{source.name}/level{level}",
            options=options | {"curriculum_level": level},
            ladder=source.name,
        )
        for level in range(count)
    ]


def _flatten(given: Any) -> Iterator[Source]:
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given)
        yield from map(_parse, [text] if _exists(text) else re.split(r"\s+\+\s+", text.strip()))
    elif isinstance(given, list | tuple) and given and not isinstance(given[0], dict):
        for part in given:
            yield from _flatten(part)
    elif isinstance(given, list | tuple) or is_dataset(given):
        yield Source("python", given, "rows")
    else:
        raise InputError(f"a mixture holds text, lists of dicts or datasets, not {given!r:.60}")


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))


def _parse(text: str) -> Source:
    kind, location, typed = _split(text)
    options = split_options(typed)
    shared = {name: options.pop(name).strip("'\"") for name in _SHARED_OPTIONS if name in options}
    if kind in _FIXED_COLUMNS and (idle := [name for name in shared if name.endswith("_column")]):
        raise InputError(f"{text}: its columns are fixed, so it has no {idle[0]}")
    if kind == "gym":
        reader_options = {
            name: value.strip("'\"") if name == "experiment" else literal(value)
            for name, value in options.items()
        }
    elif unknown := [name for name in options if name not in _OPTIONS[kind]]:
        known = ", ".join(_SHARED_OPTIONS + _OPTIONS[kind])
        raise InputError(f"{location} has no option {unknown[0]!r}; it has {known}")
    else:
        reader_options = {name: value.strip("'\"") for name, value in options.items()}
    amount = _amount(shared.pop("fraction", None), shared.pop("count", None), text)
    given = shared.pop("name", None)
    name, is_named = given or _default_name(location), bool(given)
    return Source(kind, location, name, reader_options, amount=amount, is_named=is_named, **shared)


def _split(text: str) -> tuple[Kind, str, str]:
    """Splits a source's text into its kind, its location and its unparsed options."""
    if _exists(text):
        return "files", text, ""
    if text.startswith(tuple(f"{prefix}:" for prefix in _PREFIXES)):
        prefix, location, options, *_ = *text.split(":", 2), ""
        return _PREFIXES[prefix], location, options
    location, options, *_ = *re.split(r":(?=\s*\w+\s*=)", text, maxsplit=1), ""
    if location.startswith("traces:"):
        return "traces", location.removeprefix("traces:"), options
    is_id = _HUB_ID.fullmatch(location) and not _DATA_SUFFIX.search(location)
    return "hub" if is_id and not _exists(location) else "files", location, options


def _amount(fraction: str | None, count: str | None, text: str) -> Fraction | int:
    if fraction is not None and count is not None:
        raise InputError(f"{text}: give fraction or count, not both")
    try:
        amount = Fraction("1" if fraction is None else fraction) if count is None else int(count)
    except (ValueError, ZeroDivisionError):
        amount = 0
    if amount <= 0:
        raise InputError(f"{text}: fraction must be a number above 0, and count a whole one")
    return amount


def _default_name(location: str) -> str:
    """Returns the last part of the path that is not a glob pattern, without its extension."""
    parts = [p for p in Path(location).parts if _exists(location) or glob.escape(p) == p]
    return _DATA_SUFFIX.sub("", parts[-1]) if parts else "files"
