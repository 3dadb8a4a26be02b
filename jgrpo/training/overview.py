"""A run's data, described for a person."""

from collections.abc import Iterator

import numpy as np

from jgrpo.config.idle import warn_of_idle_settings
from jgrpo.config.schema import Config
from jgrpo.data.loading import Loader
from jgrpo.data.mixture import Part
from jgrpo.models.tokenizer import Tokenizer
from jgrpo.terminal import get_logger

log = get_logger(__name__)

_PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}


def show_data(config: Config) -> None:
    warn_of_idle_settings(config)
    if config.atropos.url:
        log.info("the training data come from Atropos, and cannot be shown before a run")
    loader = Loader.of(config)
    for key, problems in zip(("data.train", "data.eval"), loader.load_both(), strict=True):
        for part in problems.parts:
            lines = [
                f"{key}: {part.source.name}" + " (from the cache)" * part.was_cached,
                *_facts(part, list(map(str, config.reward.functions))),
            ]
            lines += _samples(part, loader.tokenizer, config.console.samples)
            log.info("%s\n", "\n".join(lines))


def _facts(part: Part, functions: list[str]) -> Iterator[str]:
    report, kept, used = part.store.report, len(part.store), len(part.rows)
    rows = f"{report.read:,} read, {report.read - kept:,} dropped, {kept:,} kept"
    lengths = np.percentile(
        part.store.lengths[part.rows], list(_PERCENTILES.values()), method="nearest"
    )
    more = f" and {len(report.files) - 3} more" * (len(report.files) > 3)
    facts = {
        "files": [", ".join(report.files[:3]) + more] if report.files else [],
        "format": [f"{name}: {count:,}" for name, count in report.formats.counts.items()],
        "rows": [rows + f", {used:,} in the mixture" * (used != kept)],
        "dropped": report.dropped.lines(),
        "note": report.notes.lines(),
        "reward": [f"{name}: {n:,}" for name, n in report.verifiers.counts.items()] + functions,
        "columns": [", ".join(report.columns) or "(none)"],
        "tokens": [", ".join(map("{} {}".format, _PERCENTILES, lengths))],
    }
    return (f"  {name:<9}{line}" for name, lines in facts.items() for line in lines)


def _samples(part: Part, tokenizer: Tokenizer, count: int) -> Iterator[str]:
    for row in part.rows[:count]:
        problem = part.store[int(row)]
        yield f"\n  {problem.origin}: {len(problem.tokens)} tokens, answer {problem.answer!r:.200}"
        text = tokenizer.decode(problem.tokens, special_tokens=True)
        yield from (f"  | {line}" for line in text.split("\n"))
