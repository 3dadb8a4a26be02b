"""Compiling a run's programs in the background, while it traces others and starts to sample."""

import concurrent.futures
import contextlib
import os
from collections.abc import Iterable, Iterator

import jax

from jgrpo.training.setup.programs import Call

_THREADS = max(2, (os.cpu_count() or 1) // 4)


@contextlib.contextmanager
def compiling(calls: Iterable[Call], device: jax.Device) -> Iterator[None]:
    """Fills JAX's caches. A call of a program that is still being compiled waits for it.

    The compiler's errors are dropped here, since the real call compiles again and raises them.
    """
    pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "compile")
    try:
        if jax.process_count() == 1:  # Hosts with GPUs tune kernels together, and in one order.
            jobs = [pool.submit(call.lower().compile) for call in calls]
            if device.platform != "cpu":  # Tuning a kernel needs the device and its memory.
                concurrent.futures.wait(jobs)
        yield
    finally:
        pool.shutdown(cancel_futures=True)
