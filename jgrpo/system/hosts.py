"""Keeping the processes of a run in step. With one process, each function is a plain call.

All processes run the same loop, which is deterministic given its checkpoint. Anything that could
differ between them, such as a reward, a file or a signal, goes through `from_leader` or `together`.
"""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jgrpo.system import interrupts
from jgrpo.system.errors import InputError, RunError
from jgrpo.system.terminal import printable

Result = TypeVar("Result")

_FIRST_CHUNK, _CHUNK = 2**12, 2**18  # Bytes per all-gather. Each size compiles a program.
AGREED = InputError, RunError, interrupts.Stopped  # Every process raises these at the same point.


def abandon(cause: str, *, status: int = 1) -> NoReturn:
    """Exits this process at once. A clean exit would wait for others that are dead or blocked."""
    message = f"error: process {jax.process_index()} stops: {printable(cause)}"
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


def is_leader() -> bool:
    """Whether this is the leader, process 0, which computes the rewards and writes the workdir."""
    return jax.process_index() == 0


def gather(value: Result) -> list[Result]:
    """All-gathers a picklable value, and returns every process's in order."""

    def exchange(part: bytes, size: int) -> np.ndarray:
        return multihost_utils.process_allgather(np.frombuffer(part.ljust(size, b"\0"), np.uint8))

    if jax.process_count() == 1:
        return [value]
    content = pickle.dumps(value)
    message = len(content).to_bytes(8) + content
    chunks = [exchange(message[:_FIRST_CHUNK], _FIRST_CHUNK)]
    longest = 8 + max(int.from_bytes(row[:8].tobytes()) for row in chunks[0])
    chunks += (
        exchange(message[i : i + _CHUNK], _CHUNK) for i in range(_FIRST_CHUNK, longest, _CHUNK)
    )
    return [pickle.loads(row[8:].tobytes()) for row in np.concatenate(chunks, axis=1)]


def gather_over(mesh: jax.sharding.Mesh, value: Result) -> list[Result]:
    """Like `gather`, but involves no other process if the mesh has only this one's devices."""
    return gather(value) if mesh.is_multi_process else [value]


def check_equal(facts: dict[str, Any]) -> None:
    """Raises, naming the keys that differ, unless all processes pass the same `facts`."""
    first, *others = gather(facts)
    for index, other in enumerate(others, 1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise InputError(f"processes 0 and {index} differ in {', '.join(names)}")


def _share(work: Callable[[], Any], *, send: bool) -> tuple[Any, Any]:
    """Returns `work`'s result here and on the leader, or raises the first `AGREED` error on all."""
    result = failure = None
    if jax.process_count() == 1:
        return (result := work()), result
    try:
        result = work()
    except AGREED as error:
        failure = error
    outcomes = gather((result if send else None, failure))
    if not (failed := [(i, error) for i, (_, error) in enumerate(outcomes) if error]):
        return result, outcomes[0][0]
    index, first = failed[0]
    if index and not isinstance(first, interrupts.Stopped):
        first = type(first)(f"on process {index}: {first}")
    raise first from failure


def together(work: Callable[[], Result]) -> Result:
    """Runs `work` on every process; if one fails, all do. `work` must not wait for the others."""
    return _share(work, send=False)[0]


def from_leader(work: Callable[[], Result]) -> Result:
    """Runs `work` on the leader only. Every process gets its result, or its error."""
    return _share(lambda: work() if is_leader() else None, send=True)[1]


def check(*, may_stop: bool = True) -> None:
    """Runs `interrupts.check` on every process, so that all stop if one must."""
    together(lambda: interrupts.check(may_stop=may_stop))


def to_leader(tree: Any) -> Any:
    """Gathers sharded arrays so that the leader can read them whole. Other processes get Nones."""

    def fetch(x: jax.Array) -> np.ndarray | None:
        whole = multihost_utils.process_allgather(x, tiled=True)
        return whole if is_leader() else None

    return tree if jax.process_count() == 1 else jax.tree.map(fetch, tree)


def hold(
    resources: contextlib.ExitStack, resource: Callable[[], contextlib.AbstractContextManager]
) -> None:
    """Enters a context manager on the leader only, and keeps it open until `resources` closes."""

    def enter() -> None:
        resources.enter_context(resource())

    from_leader(enter)
