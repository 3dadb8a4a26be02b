"""One source's way to tokens: read, transformed, recognised, checked and encoded."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from jgrpo.data.checks import Checker
from jgrpo.data.formats import Formats
from jgrpo.data.limits import check_values
from jgrpo.data.problem import Problem, Row, key_of
from jgrpo.data.prompts import Encoder
from jgrpo.data.report import Report
from jgrpo.data.source import Source
from jgrpo.data.store import Entry
from jgrpo.data.transforms import Transforms
from jgrpo.errors import InputError

_CHUNK_ROWS, _CHUNK_SIZE = 1024, 4 * 2**20  # A chunk ends at either, which bounds the memory.


def prepare(
    rows: Iterable[Row],
    source: Source,
    report: Report,
    *,
    transforms: Transforms,
    formats: Formats,
    checker: Checker | None,
    encoder: Encoder,
) -> Iterator[list[Entry]]:
    """The rows that are kept, in chunks. `report` accounts for all the others."""
    digest, answers = hashlib.sha256(), hashlib.sha256()
    with tqdm(rows, source.name, unit=" rows", leave=False, delay=2, disable=None) as shown:
        for chunk in _chunks(shown, source, report, transforms, formats, checker):
            entries = _encode(chunk, encoder)
            for _, problem, tokens in entries:
                digest.update(np.array([len(tokens), *tokens], "<i4").tobytes())
                answers.update(f"{problem.answer!a}\n".encode())
                report.top_token = max(report.top_token, (max(tokens), problem.origin))
                report.columns |= dict.fromkeys(problem.columns)
            yield entries
    report.tokens_sha256, report.answers_sha256 = digest.hexdigest(), answers.hexdigest()
    if checker:
        checker.finish()


def _chunks(
    rows: Iterable[Row],
    source: Source,
    report: Report,
    transforms: Transforms,
    formats: Formats,
    checker: Checker | None,
) -> Iterator[list[tuple[int, Problem]]]:
    chunk, size = [], 0
    for row in rows:
        report.read += 1
        try:
            size += check_values(row.values)
            if (values := transforms.apply(row, report)) is None:
                continue
            if values is not row.values:
                size += check_values(values)
            fields = formats.read(values)
            checks = checker.checks(fields, row) if checker else ()
        except InputError as error:
            raise InputError(f"{row.origin}: {error}") from error
        report.formats.add("reasoning-gym" if row.task else fields.format, row.origin)
        name = fields.data_source or source.name
        if row.task and source.location == "composite":
            name = f"{source.name}/{row.task.name}"
        problem = Problem(fields.prompt, fields.columns, row.origin, name, fields.answer, checks)
        # A task is held out by its question as generated, whatever a transform makes of it.
        chunk.append((key_of(row.values["question"] if row.task else fields.prompt), problem))
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_SIZE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode(chunk: Sequence[tuple[int, Problem]], encoder: Encoder) -> list[Entry]:
    encoded = encoder.encode([problem for _, problem in chunk])
    return [Entry(*pair, tokens) for pair, tokens in zip(chunk, encoded, strict=True) if tokens]
