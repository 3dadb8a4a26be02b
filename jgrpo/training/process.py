"""Preparing the process for a command or a call of the API.

JAX is imported inside the functions, so that `--help` and errors in the flags appear quickly.
"""

import contextlib
import functools
import gc
import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType

from jgrpo.config.flags import parse_flags
from jgrpo.config.schema import Config
from jgrpo.system import InputError
from jgrpo.system.errors import exit_on_error

_arranged: set[str] = set()  # The features that were set up before JAX started.


@contextlib.contextmanager
def prepared(config: Config | None) -> Iterator[None]:
    """Configures JAX, the GPUs and the console, and joins the cluster. Safe to use repeatedly.

    With None, it joins no cluster and uses the CPU, since a run may be using the accelerators.
    """
    import jax

    from jgrpo.system import cluster, hosts, runtime

    runtime.configure_process(deterministic=bool(config and config.deterministic))
    runtime.make_room_for_programs()
    if config:
        _arrange_gpus(config)
    else:
        jax.config.update("jax_platforms", "cpu")
    from jgrpo.training import console

    joined = cluster.joined(**vars(config.hosts)) if config else contextlib.nullcontext()
    with console.quiet_orbax(), joined:
        console.show_messages(quiet=config is not None and not hosts.is_leader())
        yield


def _arrange_gpus(config: Config) -> None:
    import jax

    from jgrpo.engines.vllm import gpus
    from jgrpo.system import runtime

    wanted = {"deterministic": config.deterministic, "starting vLLM": config.starts_vllm}
    needs = {name for name, is_wanted in wanted.items() if is_wanted}
    if not runtime.has_started():
        _arranged.update(needs)
    elif jax.default_backend() == "gpu" and (late := needs - _arranged):
        raise InputError(f"on a GPU, {min(late)} must come before any other use of JAX; restart")
    if config.starts_vllm:
        gpus.leave_room(config.vllm)


def run_training(command: str, kind: str, argv: Sequence[str] | None) -> None:
    """Runs a training command from its flags. `kind` names a module of `jgrpo.training.kinds`."""
    with exit_on_error("interrupted; the same command resumes from the last checkpoint"):
        config, workdir = parse_flags(argv, command)
        with prepared(config):
            _import_kind(kind).train(config, workdir)


@functools.cache
def _import_kind(kind: str) -> ModuleType:
    """Keeps the garbage collector from walking the libraries' objects, now and while JAX traces."""
    gc.disable()
    try:
        return importlib.import_module(f"jgrpo.training.kinds.{kind}")
    finally:
        gc.freeze()
        gc.enable()
