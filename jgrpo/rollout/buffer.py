"""The replay buffer: every group that has been drawn, until it is trained on or given up."""

import collections
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from jgrpo.data.iterator import Draw
from jgrpo.data.problem import Problem
from jgrpo.engines.protocol import Response


class Status(enum.StrEnum):
    WAITING = "waiting"  # No token has been sampled.
    RUNNING = "running"  # The group is with the sampler.
    ABORTED = "aborted"  # Some responses are unfinished, and will continue where they stopped.
    EXPIRED = "expired"  # Some responses were too stale, and start again.
    COMPLETED = "completed"
    # A group leaves the buffer with one of these statuses.
    FAILED = "failed"
    FILTERED = "filtered"
    TRAINED = "trained"


@dataclasses.dataclass
class Entry:
    draw: Draw
    responses: Sequence[Response]
    status: Status = Status.WAITING
    error: str = ""

    @property
    def id(self) -> int:
        return self.draw.group_id

    @property
    def task(self) -> str:
        return self.draw.row.source


class ReplayBuffer:
    """Holds groups in the order they were drawn, so the stalest come first."""

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self._ids: dict[Status, set[int]] = {status: set() for status in Status}
        self._changes: collections.Counter[tuple[str, Status]] = collections.Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, group_id: int) -> Entry:
        return self._entries[group_id]

    def add(self, draw: Draw) -> None:
        self._put(Entry(draw, [Response()] * len(draw.rollout_ids)))

    def _put(self, entry: Entry) -> None:
        self._entries[entry.id] = entry
        self._ids[entry.status].add(entry.id)

    def select(self, *statuses: Status, task: str | None = None) -> list[Entry]:
        """Returns the groups with one of `statuses` (any, if none is given), optionally by task."""
        ids = sorted(i for status in statuses for i in self._ids[status])
        entries = map(self._entries.__getitem__, ids if statuses else self._entries)
        return [entry for entry in entries if task in (None, entry.task)]

    def mark(self, entry: Entry, status: Status) -> None:
        if status in (Status.ABORTED, Status.EXPIRED) and status != entry.status:
            self._changes[entry.task, status] += 1
        self._ids[entry.status].remove(entry.id)
        self._ids[status].add(entry.id)
        entry.status = status

    def retire(self, entry: Entry, status: Status) -> None:
        self._changes[entry.task, status] += 1
        self._ids[entry.status].remove(entry.id)
        del self._entries[entry.id]

    def take_changes(self) -> collections.Counter[tuple[str, Status]]:
        """Counts, by task and status, the groups aborted, expired or retired since last called."""
        changes, self._changes = self._changes, collections.Counter()
        return changes

    def get_state(self) -> list[dict[str, Any]]:
        """Returns the groups as JSON. A running group is saved as it was when submitted."""
        return [
            {
                "row": entry.draw.row_index,
                "epoch": entry.draw.epoch,
                "group_id": entry.id,
                "rollout_id": entry.draw.rollout_ids.start,
                "status": Status.ABORTED if entry.status == Status.RUNNING else entry.status,
                "error": entry.error,
                "responses": [response.to_json() for response in entry.responses],
            }
            for entry in self._entries.values()
        ]

    def set_state(self, state: list[dict[str, Any]], problems: Sequence[Problem]) -> None:
        self._entries, self._ids = {}, {status: set() for status in Status}
        for saved in state:
            responses = [Response.from_json(response) for response in saved["responses"]]
            ids = range(saved["rollout_id"], saved["rollout_id"] + len(responses))
            row, group_id = saved["row"], saved["group_id"]
            draw = Draw(problems[row], row, saved["epoch"], group_id, ids, is_padding=False)
            self._put(Entry(draw, responses, Status(saved["status"]), saved["error"]))
