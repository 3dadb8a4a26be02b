"""A run's length, in steps or in epochs, and the steps at which periodic work is due."""

import dataclasses
import math
from typing import NamedTuple

from jgrpo.config.schema import Config
from jgrpo.learner.optimizer import learning_rate
from jgrpo.rewards.arguments import Schedule
from jgrpo.rollout.batch_source import BatchSource
from jgrpo.system import InputError, log


class Epoch(NamedTuple):
    rows: int  # Training rows in one epoch.
    per_step: int  # Rows that one step trains on.


def epochs_of(config: Config) -> int | None:
    """The run's length in epochs, or None if it is given in steps."""
    return None if config.num_steps is not None else config.num_epochs or 1


def last_step(config: Config, epoch: Epoch, done: int, drawn: int) -> int:
    """Returns the run's last step, given that `done` steps have consumed `drawn` rows.

    For a length in epochs this is an upper bound. It falls when active sampling or the exclusion of
    prompts consumes extra rows.
    """
    if epochs := epochs_of(config):
        left = epochs * epoch.rows - drawn
        return done + math.ceil(left / epoch.per_step) if left >= 0 else 0
    return config.num_steps or 0


def schedule_of(config: Config, epoch: Epoch) -> Schedule:
    epochs_per_step = epoch.per_step / epoch.rows if epoch.rows else 0.0
    return Schedule(max(last_step(config, epoch, 0, 0), 1), epochs_per_step)


def check_length(config: Config, last: int, done: int) -> None:
    if last < done:
        raise InputError(f"the checkpoint of step {done} is beyond num_steps or num_epochs")
    may_have_shrunk = done and epochs_of(config)  # See `last_step`.
    if config.optimizer.warmup_steps > last > 0 and not may_have_shrunk:
        raise InputError(f"optimizer.warmup_steps exceeds the run's {last} steps")


@dataclasses.dataclass
class Cadence:
    """Which step is the last, and after which steps the loop syncs, evaluates and saves."""

    config: Config
    epoch: Epoch
    source: BatchSource
    has_evaluation: bool
    is_stopped: bool = False  # A callback or `best.patience` has made the current step the last.

    def last_step(self, done: int) -> int:
        if self.is_stopped or (done and self.source.is_exhausted):
            return done
        return last_step(self.config, self.epoch, done, self.source.position)

    def is_last(self, step: int) -> bool:
        return step >= self.last_step(step)

    def is_finished(self, done: int) -> bool:
        """Whether a run that starts after `done` steps has none left."""
        last = last_step(self.config, self.epoch, done, self.source.position)
        return self.is_stopped or done >= last

    def check_length(self, done: int) -> None:
        # Counts the prompts drawn, not just those used: prompts in flight must fit in the run too.
        last = last_step(self.config, self.epoch, done, self.source.drawn)
        check_length(self.config, last, done)
        if (step := self.config.profile.step) and not done < step <= last:
            log.warning("profile.step has no effect: this runs from step %d to %d", done + 1, last)

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config.optimizer, step, self.last_step(step - 1))

    def syncs(self, step: int) -> bool:
        """Whether the engine needs this step's weights, for more rollouts or for an evaluation."""
        is_due = step % self.config.sync_every == 0 and not self.is_last(step)
        return is_due or self.evaluates(step)

    def evaluates(self, step: int, *, is_first: bool = False) -> bool:
        return self.has_evaluation and (is_first or self._is_due(step, self.config.eval.every))

    def saves(self, step: int, skipped_updates: int) -> bool:
        # After a skipped update the weights are suspect, and must not displace a good checkpoint.
        return self._is_due(step, 0 if skipped_updates else self.config.checkpoint.every)

    def _is_due(self, step: int, every: int) -> bool:
        return self.is_last(step) or (every > 0 and step % every == 0)
