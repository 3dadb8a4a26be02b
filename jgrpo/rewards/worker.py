"""A process to score in, which is killed when it overruns its time."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import loky

from jgrpo.rewards.functions import RewardError

Result = TypeVar("Result")


def _follow(parent: int) -> None:
    """Leaves Ctrl-C to the trainer, and ends the worker if the trainer is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Worker:
    """Runs calls one at a time. After a time-out or a crash, the next call gets a new process."""

    def __init__(self, warm_up: Callable[[], object]) -> None:
        """`warm_up` runs in each new process, off the clock, so that imports may be slow."""
        self._warm_up = warm_up
        self._executor: loky.ProcessPoolExecutor | None = None

    def start(self) -> loky.ProcessPoolExecutor:
        if self._executor is None:
            self._executor = loky.ProcessPoolExecutor(
                max_workers=1, initializer=_follow, initargs=(os.getpid(),)
            )
            try:
                self.call(self._warm_up, timeout=None)
            except BaseException:
                self.close()
                raise
        return self._executor

    def call(
        self, function: Callable[..., Result], *arguments: Any, timeout: float | None
    ) -> Result:
        """Raises `TimeoutError` after `timeout` seconds, and `RewardError` if the process dies."""
        try:
            return self.start().submit(function, *arguments).result(timeout)
        except TimeoutError:
            self.close()
            raise
        except loky.BrokenProcessPool as error:
            self.close()
            raise RewardError("the process that scores the responses died") from error

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)
            self._executor = None
