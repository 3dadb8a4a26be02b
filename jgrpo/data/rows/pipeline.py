"""Turns one source's rows into tokens: transform, find the fields, choose verifiers, encode."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jgrpo.data.accounting import Report
from jgrpo.data.cache import Entry
from jgrpo.data.problem import Problem, Row, key_of
from jgrpo.data.rows.checks import Checker
from jgrpo.data.rows.conversations import Conversations
from jgrpo.data.rows.formats import Fields, Formats
from jgrpo.data.rows.prompts import Encoder
from jgrpo.data.rows.replies import Replies
from jgrpo.data.rows.row_size import check_values
from jgrpo.data.rows.transforms import Transforms
from jgrpo.data.rows.unseen import unseen_columns
from jgrpo.data.source import Source
from jgrpo.rewards.verifiers.answers.extraction import parse_cell
from jgrpo.system import InputError
from jgrpo.system.terminal import printable

_CHUNK_ROWS, _CHUNK_SIZE = 1024, 4 * 2**20  # A chunk ends at either limit, to bound memory.


class Pipeline(NamedTuple):
    source: Source
    report: Report  # Accounts for every row.
    transforms: Transforms
    formats: Formats | Conversations
    checker: Checker | None
    encoder: Encoder
    drops_unusable: bool
    replies: Replies | None = None  # Only for supervised training.

    def run(self, rows: Iterable[Row]) -> Iterator[list[Entry]]:
        """Yields the entries of the rows that are kept, in chunks."""
        report, prompts, answers = self.report, hashlib.sha256(), hashlib.sha256()
        name = printable(self.source.name)
        with tqdm(rows, name, unit=" rows", leave=False, delay=2, disable=None) as bar:
            for entries in map(self._encode, self._chunks(bar)):
                for _, problem, tokens in entries:
                    for ids in tokens, *itertools.chain(*problem.examples):
                        prompts.update(np.array([len(ids), *ids], "<i4").tobytes())
                        report.top_token = max(report.top_token, (max(ids), problem.origin))
                    for example in problem.examples:
                        report.longest_example = max(report.longest_example, len(example.tokens))
                    answers.update(f"{problem.answer!a}\n".encode())
                    report.columns |= dict.fromkeys(problem.columns)
                yield entries
        report.tokens_sha256, report.answers_sha256 = prompts.hexdigest(), answers.hexdigest()
        if self.checker:
            self.checker.finish()

    def _chunks(self, rows: Iterable[Row]) -> Iterator[list[tuple[int, Problem]]]:
        chunk, size = [], 0
        for row in rows:
            self.report.read += 1
            try:
                size += check_values(row.values)
                if (values := self.transforms.apply(row, self.report)) is None:
                    continue
                if values is not row.values:
                    size += check_values(values)
                chunk += self._if_usable(row, values)
            except InputError as error:
                raise InputError(f"{row.origin}: {error}") from error
            if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_SIZE:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def _if_usable(self, row: Row, values: dict[str, Any]) -> list[tuple[int, Problem]]:
        try:
            key, problem = self._recognise(row, fields := self.formats.read(values))
            if not (self.replies and fields.chat):
                return [(key, problem)]
            examples = self.replies.examples(problem, fields.chat)
        except InputError as error:
            if not self.drops_unusable:
                remedy = "data.unusable_rows=drop leaves out such rows, and counts them"
                raise InputError(f"{error}. Or {remedy}") from error
            self.report.dropped.add("unusable", f"{row.origin}: {error}")
            return []
        if not examples:
            self.replies.refuse_as_too_long(row.origin)
            return []
        return [(key, dataclasses.replace(problem, examples=examples))]

    def _recognise(self, row: Row, fields: Fields) -> tuple[int, Problem]:
        """Returns a row's prompt key and its problem. `fields` are from after the transforms."""
        only_has_replies = fields.chat and fields.answer is None
        checks = self.checker.checks(fields, row) if self.checker and not only_has_replies else ()
        self.report.formats.add("reasoning-gym" if row.task else fields.format, row.origin)
        name = (not self.source.is_named and fields.data_source) or self.source.name
        if row.task and self.source.location == "composite":
            name = f"{self.source.name}/{row.task.name}"
        # A gym problem is held out by its generated question, not by the transformed one.
        key = key_of(row.values["question"] if row.task else fields.prompt)
        tools = self.encoder.catalogue.allowed(parse_cell(fields.columns.get("tools")))
        problem = Problem(
            fields.prompt, fields.columns, row.origin, name, fields.answer, checks, tools=tools
        )
        for column in unseen_columns(problem):
            note = f"rows whose {column!r} the prompt does not show (see data.transform)"
            self.report.notes.add(note, row.origin)
        return key, problem

    def _encode(self, chunk: Sequence[tuple[int, Problem]]) -> list[Entry]:
        encoded = self.encoder.encode([problem for _, problem in chunk])
        return [Entry(*pair, tokens) for pair, tokens in zip(chunk, encoded, strict=True) if tokens]
