"""The report on a source's rows: how many were read, which were dropped, and any warnings."""

import collections
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass
class Tally:
    """Counts rows by reason, and remembers where each reason first occurred."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, reason: str, origin: str, count: int = 1) -> None:
        self.counts[reason] += count
        self.first.setdefault(reason, origin)

    def lines(self) -> Iterator[str]:
        for reason, count in self.counts.items():
            yield f"{reason}: {count:,} (first: {self.first[reason]})"


@dataclasses.dataclass
class Report:
    read: int = 0
    files: list[str] = dataclasses.field(default_factory=list)
    dropped: Tally = dataclasses.field(default_factory=Tally)
    notes: Tally = dataclasses.field(default_factory=Tally)  # Warnings that drop no row.
    formats: Tally = dataclasses.field(default_factory=Tally)
    verifiers: Tally = dataclasses.field(default_factory=Tally)
    columns: dict[str, None] = dataclasses.field(default_factory=dict)  # An ordered set.
    top_token: tuple[int, str] = (0, "")  # The highest token id, and a row that has it.
    longest_example: int = 0  # In tokens.
    tokens_sha256: str = ""
    answers_sha256: str = ""

    def warnings(self) -> list[str]:
        return [*(f"rows dropped, {line}" for line in self.dropped.lines()), *self.notes.lines()]
