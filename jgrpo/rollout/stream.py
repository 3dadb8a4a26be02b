"""The stream, GRPO's batch source: it draws prompts and returns scored groups with advantages."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from jgrpo.config.sections.data import CurriculumConfig
from jgrpo.config.sections.rollout import StreamConfig
from jgrpo.data.iterator import PromptIterator
from jgrpo.data.mixture import Mixture
from jgrpo.engines.protocol import Response
from jgrpo.rollout.batch_source import BatchSource, Rollouts
from jgrpo.rollout.buffer import Status
from jgrpo.rollout.collector import Collector
from jgrpo.rollout.curriculum import Curriculum
from jgrpo.rollout.filtering import Filter, Verdict
from jgrpo.rollout.metrics import step_metrics
from jgrpo.system import InputError, log

_STATUSES = {"trained": Status.TRAINED, "failed": Status.FAILED}
_REMEDIES = {
    "zero": ("all scored 0", "check the reward, or try easier data or longer responses"),
    "solved": ("were all solved", "try harder data"),
    "other": ("had equal rewards", "check the reward, or raise rollout.group_size"),
    "truncated": ("were truncated", "raise rollout.max_new_tokens"),
    "failed": ("got no reward", "check the reward"),
}


class Stream(BatchSource[Rollouts]):
    """Produces each step's rollouts, and draws prompts `async_steps` steps ahead.

    Groups are used in the order they were drawn, so none waits for more than `async_steps` steps.
    """

    def __init__(
        self,
        problems: Mixture,
        prompts: PromptIterator,
        collector: Collector,
        group_filter: Filter,
        config: StreamConfig,
        *,
        prompts_per_step: int,
        curriculum: Curriculum | None = None,
    ) -> None:
        self._problems, self.prompts, self._collector = problems, prompts, collector
        self._buffer, self._filter = collector.buffer, group_filter
        self._config, self._size = config, prompts_per_step
        self._curriculum = curriculum or Curriculum(problems, CurriculumConfig())

    @property
    def is_exhausted(self) -> bool:
        return not self._buffer and not self.prompts.has_next()

    @property
    def drawn(self) -> int:
        return self.prompts.position

    @property
    def position(self) -> int:
        return self.drawn - len(self._buffer)

    def shortage(self) -> str | None:
        cause = self.is_exhausted and self.prompts.shortage()
        return f"{cause}: each reached stream.no_resampling_pass_rate" if cause else None

    def get_state(self) -> dict[str, Any]:
        state = {"prompts": self.prompts.get_state(), "buffer": self._buffer.get_state()}
        return state | self._collector.scorer.get_state() | self._curriculum.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        if "drawn" in state:  # Checkpoint format 1 had the same order, and saved only this count.
            collections.deque(itertools.islice(self.prompts, state["drawn"]), maxlen=0)
            return
        self.prompts.set_state(state["prompts"])
        self._buffer.set_state(state["buffer"], self._problems)
        self._collector.scorer.set_state(state)
        self._curriculum.set_state(state)

    def forget_responses(self) -> None:
        """Discards the buffered responses. Their prompts stay, and are sampled again."""
        for entry in self._buffer.select(Status.ABORTED, Status.EXPIRED, Status.COMPLETED):
            entry.responses = [Response()] * len(entry.responses)
            self._buffer.mark(entry, Status.EXPIRED)

    def next_batch(self, version: int) -> Rollouts:
        self._collector.begin(version)
        verdicts: list[Verdict] = []
        excluded = before_refill = 0
        while (wanted := self._wanted(verdicts)) and not self.is_exhausted:
            self._draw(wanted + self._config.async_steps * self._size)
            taken = self._collector.take(wanted)
            batch = [verdict.scored for verdict in verdicts] + [scored for _, scored in taken]
            before_refill = len(verdicts)
            advantages = self._filter.advantages(batch, version + 1, start=before_refill)
            for (entry, scored), values in zip(taken, advantages, strict=True):
                verdicts.append(verdict := self._filter.judge(entry.draw, scored, values))
                self._buffer.retire(entry, _STATUSES.get(verdict.outcome, Status.FILTERED))
                excluded += self._exclude_if_solved(verdict)
                self._curriculum.see(entry.draw, scored)
        if before_refill:
            advantages = self._filter.advantages(batch, version + 1)
            verdicts = list(map(self._revised, verdicts, advantages))
        self._collector.end()
        self._report_shortfall(verdicts, version + 1)
        metrics = step_metrics(verdicts, self._collector, version=version, size=self._size)
        metrics |= {"groups/excluded": excluded} | self._curriculum.metrics
        return Rollouts(verdicts, metrics)

    def _revised(self, verdict: Verdict, advantages: Sequence[float]) -> Verdict:
        """Updates advantages after refills changed the batch's statistics. Outcomes are final."""
        revised = self._filter.judge(verdict.draw, verdict.scored, advantages)
        return revised if revised.outcome == verdict.outcome else verdict

    def _wanted(self, verdicts: Sequence[Verdict]) -> int:
        """Returns how many more groups this step needs."""
        if not self._config.active_sampling:
            return self._size - len(verdicts)
        missing = self._size - sum(verdict.outcome == "trained" for verdict in verdicts)
        return min(missing, self._config.max_refills * self._size + self._size - len(verdicts))

    def _draw(self, size: int) -> None:
        """Fills the buffer one prompt at a time, so a step can span epochs without padding."""
        while len(self._buffer) < size and self.prompts.has_next():
            self._buffer.add(self._curriculum.at_level(*next(self.prompts).draws))

    def _exclude_if_solved(self, verdict: Verdict) -> bool:
        threshold = self._config.no_resampling_pass_rate
        if threshold is None or not verdict.scored.solve_rate >= threshold - 1e-9:
            return False
        return sum(map(self.prompts.exclude, self._problems.copies(verdict.draw.row_index))) > 0

    def _report_shortfall(self, verdicts: Sequence[Verdict], step: int) -> None:
        outcomes = collections.Counter[str](verdict.outcome for verdict in verdicts)
        trained = outcomes.pop("trained", 0)
        gave_up = self._config.active_sampling and trained < self._size and not self.is_exhausted
        if not outcomes or (trained and not gave_up):
            return
        causes = ", ".join(f"{n} {_REMEDIES[outcome][0]}" for outcome, n in outcomes.most_common())
        why = f"of {len(verdicts)} groups, {causes}; {_REMEDIES[outcomes.most_common()[0][0]][1]}"
        if not gave_up:
            log.warning("step %d has nothing to train on: %s", step, why)
            return
        message = f"active sampling found {trained} of {self._size} groups for step {step}: {why}"
        if not trained:
            problem, (response, *_), (reward, *_), *_ = verdicts[-1].scored
            raise InputError(
                f"{message}. stream.max_refills sets how long it tries. For example, "
                f"{problem.origin} got {reward:g} for {response.text[-200:]!r}"
            )
        log.warning("%s", message)
