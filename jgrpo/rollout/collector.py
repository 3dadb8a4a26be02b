"""Sampling and scoring the buffer's groups, and returning them in the order they were drawn."""

import collections
import math
import time
from collections.abc import Callable, Iterable

from jgrpo.engines.protocol import Request, Response, Result, Sampler
from jgrpo.rewards.scores import GIVE_UP_AFTER
from jgrpo.rollout.buffer import Entry, ReplayBuffer, Status
from jgrpo.rollout.failures import FailureWatch
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.rollout.scoring import Pending, Scorer
from jgrpo.system import RunError, hosts, log

_TO_SAMPLE = Status.EXPIRED, Status.ABORTED, Status.WAITING  # Submitted in this order.
_DONE = Status.COMPLETED, Status.FAILED


class Collector:
    """Samples the buffer's groups, and scores each as it completes, while others are sampled.

    The timing of a score never affects what is sampled, so a run does not depend on the clock. Only
    the leader scores, so the hosts agree even if a reward is not deterministic.
    """

    def __init__(
        self, sampler: Sampler, scorer: Scorer, *, max_staleness: int, inflight_updates: bool
    ) -> None:
        self.buffer, self.scorer = ReplayBuffer(), scorer
        self.seconds: dict[str, float] = collections.defaultdict(float)  # In this step.
        self._sampler = sampler
        self._max_staleness, self._inflight = max_staleness, inflight_updates
        self._version = self._failures = 0
        self._scores: dict[int, Pending] = {}
        self._watch = FailureWatch()
        self._stalls: collections.Counter[int] = collections.Counter()  # Tries with no new token.

    def begin(self, version: int) -> None:
        """Starts a step, for which the engine has been given this version of the weights."""
        self._version = version
        self.seconds.clear()
        self._stalls.clear()
        for entry in self.buffer.select(*_TO_SAMPLE, Status.COMPLETED):
            self._update_status(entry)

    def take(
        self, count: int, on_progress: Callable[[int], None] | None = None
    ) -> list[tuple[Entry, ScoredGroup]]:
        """Samples and scores the `count` oldest groups. The caller retires them from the buffer.

        `on_progress` is told from time to time how many of them have been sampled.
        """
        entries, started = self.buffer.select()[:count], time.perf_counter()
        self._submit()
        for entry in entries:
            while entry.status not in _DONE:
                hosts.check()
                self._receive(self._sampler.step())
                self._submit()
                if on_progress:
                    on_progress(sum(entry.status in _DONE for entry in entries))
        sampled = time.perf_counter()
        rewards = hosts.from_leader(lambda: [self._scored(entry)[2:] for entry in entries])
        scored = [
            (entry, ScoredGroup(entry.draw.row, entry.responses, *scoring))
            for entry, scoring in zip(entries, rewards, strict=True)
        ]
        self.seconds["sample"] += sampled - started
        self.seconds["score"] += time.perf_counter() - sampled
        return scored

    def end(self) -> None:
        """Ends a step. The weights may change after this."""
        hosts.from_leader(self._watch.end_batch)
        started = time.perf_counter()
        self._receive(self._sampler.pause(finish=not self._inflight))
        self.seconds["sample"] += time.perf_counter() - started

    def _submit(self) -> None:
        for status in _TO_SAMPLE:
            for entry in self.buffer.select(status):
                row = entry.draw.row
                self._sampler.submit(Request(entry.id, row.tokens, entry.responses, row.tools))
                self.buffer.mark(entry, Status.RUNNING)

    def _receive(self, results: Iterable[Result]) -> None:
        for result in results:
            entry = self.buffer[result.id]
            before, entry.error = _token_count(entry), result.error
            if not result.error:
                entry.responses = result.responses
                self._update_status(entry)
                has_grown = _token_count(entry) > before
                self._stalls[entry.id] = 0 if has_grown else self._stalls[entry.id] + 1
            if self._stalls[entry.id] >= GIVE_UP_AFTER and entry.status != Status.COMPLETED:
                entry.error = (
                    f"{GIVE_UP_AFTER} tries gave no token from weights that are new enough"
                )
            if entry.error:
                entry.responses = [Response()] * len(entry.responses)
                self.buffer.mark(entry, Status.FAILED)

    def _update_status(self, entry: Entry) -> None:
        """Sets the status of a group that is not running, and starts scoring it if complete."""
        if any(map(self._is_stale, entry.responses)):
            entry.responses = [Response() if self._is_stale(r) else r for r in entry.responses]
            self.buffer.mark(entry, Status.EXPIRED)
            if outdated := self._scores.pop(entry.id, None):
                outdated.cancel()
        elif all(response.is_finished for response in entry.responses):
            self.buffer.mark(entry, Status.COMPLETED)
            if hosts.is_leader() and entry.id not in self._scores:
                self._scores[entry.id] = self.scorer.submit(entry.draw.row, entry.responses)
        elif entry.status != Status.EXPIRED:
            self.buffer.mark(entry, Status.ABORTED if _token_count(entry) else Status.WAITING)

    def _is_stale(self, response: Response) -> bool:
        versions = set(response.versions)
        if not response.is_finished:
            versions.add(self._version)
        age = self._version - min(versions, default=self._version)
        return age > self._max_staleness or (len(versions) > 1 and not self._inflight)

    def _scored(self, entry: Entry) -> ScoredGroup:
        problem = entry.draw.row
        if entry.status == Status.FAILED:
            self._failures += 1
            if self._failures >= GIVE_UP_AFTER:
                raise RunError(
                    f"sampling failed for {self._failures} groups in a row: {entry.error}"
                )
            log.warning("no responses for %s: %s", problem.origin, entry.error)
            return ScoredGroup(problem, entry.responses, [math.nan] * len(entry.responses))
        self._failures = 0
        self._watch.see(scored := self._scores.pop(entry.id).result())
        return scored


def _token_count(entry: Entry) -> int:
    return sum(len(response.tokens) for response in entry.responses)
