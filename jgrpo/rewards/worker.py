"""A process to score in, which is killed when it overruns its time."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import loky

from jgrpo.rewards.functions import RewardError

Result = TypeVar("Result")


def _follow(parent: int) -> None:
    """Leaves the terminal's signals to the trainer, and exits if the trainer is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        os.setsid()
    threading.Thread(target=watch, daemon=True).start()


def _guard(group: int) -> subprocess.Popen:
    """Kills a process group when its input closes, as it does however the trainer ends.

    That reaches a reward's own subprocesses, and a worker that is stuck holding the GIL.
    """
    command = ["sh", "-c", f"read _; kill -s KILL -- -{group}"]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


class Worker:
    """Runs calls one at a time. After a time-out or a crash, the next call gets a new process."""

    def __init__(self, warm_up: Callable[[], object]) -> None:
        """`warm_up` runs in each new process, off the clock, so that imports may be slow."""
        self._warm_up = warm_up
        self._executor: loky.ProcessPoolExecutor | None = None
        self._guards: list[subprocess.Popen] = []
        self._lock, self._is_closed = threading.Lock(), False

    def start(self) -> loky.ProcessPoolExecutor:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the worker is closed")
            if self._executor is not None:
                return self._executor
            executor = self._executor = loky.ProcessPoolExecutor(
                max_workers=1, initializer=_follow, initargs=(os.getpid(),)
            )
        try:
            if os.name == "posix":
                self._guards.append(_guard(self.call(os.getpid, timeout=None)))
            self.call(self._warm_up, timeout=None)
        except BaseException:
            self._kill()
            raise
        return executor

    def call(
        self, function: Callable[..., Result], *arguments: Any, timeout: float | None
    ) -> Result:
        """Raises `TimeoutError` after `timeout` seconds, and `RewardError` if the process dies."""
        try:
            return self.start().submit(function, *arguments).result(timeout)
        except TimeoutError:
            self._kill()
            raise
        except loky.BrokenProcessPool as error:
            self._kill()
            raise RewardError("the process that scores the responses died") from error

    def _kill(self) -> None:
        with self._lock:
            if self._executor is not None:
                self._executor.shutdown(kill_workers=True)
                self._executor = None
            while self._guards:
                self._guards.pop().communicate()

    def close(self) -> None:
        """For good, and from any thread: a call in progress fails."""
        self._is_closed = True
        self._kill()
