"""What `python -m jgrpo.evaluate` does: evaluate a model once, then print and save the results."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jgrpo.config.idle import warn_of_idle_settings
from jgrpo.config.inference import EVALUATION_KEYS
from jgrpo.config.keys import replace_keys
from jgrpo.config.recorded import settings_of
from jgrpo.config.schema import Config
from jgrpo.config.validation import server_root
from jgrpo.rollout.scored import by_source
from jgrpo.system import InputError, hosts, interrupts, log, runtime
from jgrpo.system.durable import write_record
from jgrpo.training import console
from jgrpo.training.builder import warn_of_idle_keys
from jgrpo.training.identity import check_hosts_agree
from jgrpo.training.kinds import grpo
from jgrpo.training.setup.grpo import make_setup
from jgrpo.training.setup.model import on_devices
from jgrpo.training.setup.out_of_memory import advice
from jgrpo.training.setup.sizes import fitted
from jgrpo.training.standalone import results
from jgrpo.training.weights.origins import origin_of
from jgrpo.workdir.folder import lock, recorded_settings
from jgrpo.workdir.kept import Step
from jgrpo.workdir.records import append_lines

_RESULTS, _RESPONSES = "results.json", "responses.jsonl"


def evaluate(
    given: dict[str, Any],
    flagged: Sequence[str],
    workdir: Path | None,
    step: Step,
    output: Path | None,
) -> None:
    """Evaluates as a run does. `given` holds the settings; `flagged` names those set by flags."""
    origin = origin_of(given, EVALUATION_KEYS, workdir, step)
    if not (config := origin.config).data.eval:
        raise InputError("data.eval is empty; set it to a file, hf:OWNER/NAME or gym:TASK")
    _warn_of_idle_flags(config, flagged)
    warn_of_idle_settings(config)
    if limit := config.eval.max_new_tokens:  # The unused training limit need not fit the context.
        config = replace_keys(config, {"rollout.max_new_tokens": limit})
    if workdir and config.rollout.engine == "vllm":
        hosts.from_leader(lambda: _check_servers_are_free(config, workdir))
    default = Path("runs", f"eval-{Path(config.model.name).name}")
    default = workdir / f"eval-{origin.step}" if workdir else default
    folder = hosts.from_leader(lambda: _free_folder(output, default))
    setup = origin.adapted(hosts.together(lambda: make_setup(config, jax.devices())))
    setup = dataclasses.replace(setup, schedule=origin.schedule)
    setup.refuse_jetons()
    warn_of_idle_keys(config, setup.held_out)
    check_hosts_agree(config, setup)
    _, setup = fitted(config, setup, trains=False)
    setup = on_devices(config, setup, setup.pack_length)

    remedy = advice(config, setup, "sampling")
    with runtime.explaining_memory(remedy), contextlib.ExitStack() as resources:
        hosts.hold(resources, lambda: lock(folder))
        builder = grpo.GrpoBuilder(config, setup, folder, resources)
        evaluation = builder.evaluation()
        assert evaluation
        builder.engine.set_weights(origin.load(setup).weights, origin.step)
        with interrupts.watching(), console.counting_problems(len(setup.held_out)) as on_progress:
            _, groups = evaluation.run(origin.step, on_progress)
        figures = functools.partial(results.figures, stop=config.rollout.stop)
        record = {
            "model": config.model.name,
            "workdir": workdir and str(workdir.resolve()),
            "step": workdir and origin.step,
            **figures(groups),
            "dropped": sum(p.store.report.read - len(p.store) for p in setup.held_out.parts),
            "sources": {name: figures(subset) for name, subset in by_source(groups).items()},
            "config": settings_of(origin.config),
        }
        console.show_samples(groups[: config.console.samples])
        hosts.from_leader(lambda: results.show(record))
        lines = results.responses(groups, config.rollout.stop)
        hosts.from_leader(lambda: append_lines(folder / _RESPONSES, lines))
        hosts.from_leader(lambda: write_record(folder / _RESULTS, record))
    log.info("the results and the responses are in %s", folder)


def _warn_of_idle_flags(config: Config, flagged: Sequence[str]) -> None:
    used = EVALUATION_KEYS - {"rollout.max_new_tokens" if config.eval.max_new_tokens else ""}
    for key in dict.fromkeys(key for key in flagged if key not in used):
        eval_key = f"eval.{key.partition('.')[2]}".replace("group_size", "samples")
        hint = f"; see {eval_key}" * (eval_key in used)
        log.warning("%s has no effect, because nothing is trained%s", key, hint)


def _check_servers_are_free(config: Config, workdir: Path) -> None:
    """Refuses to load weights into vLLM servers that the run in `workdir` is still using."""
    run_servers = map(server_root, recorded_settings(workdir).get("vllm", {}).get("urls", ()))
    if shared := set(run_servers) & set(map(server_root, config.vllm.urls)):
        try:
            with lock(workdir):
                pass
        except InputError:
            raise InputError(
                f"the run in {workdir} is sampling from {min(shared)}, whose weights this would "
                "replace; set other vllm.urls, or rollout.engine=native"
            ) from None


def _free_folder(chosen: Path | None, default: Path) -> Path:
    def is_free(folder: Path) -> bool:
        return not any((folder / name).exists() for name in (_RESULTS, _RESPONSES))

    if chosen and not is_free(chosen):
        raise InputError(f"{chosen} holds results already; choose another --output")
    numbered = (default.with_name(f"{default.name}-{n}") for n in itertools.count(2))
    return chosen or next(filter(is_free, itertools.chain([default], numbered)))
