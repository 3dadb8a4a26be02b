"""`python -m jgrpo.evaluate`: a model's accuracy and pass@k on held-out problems."""

from collections.abc import Sequence
from pathlib import Path

from jgrpo.config.flags import parse_step, read_flags
from jgrpo.config.inference import machine_config
from jgrpo.config.keys import flatten
from jgrpo.config.schema import KEYS
from jgrpo.system.errors import exit_on_error
from jgrpo.training.process import prepared
from jgrpo.workdir.folder import check_workdir

_DESCRIPTION = (
    "Evaluate model.name, or a checkpoint of --workdir, on data.eval. The keys of eval decide the\n"
    "sampling. With a workdir, the run's own data, prompts and reward apply unless you set others."
)
# A preset or config file overrides all of a run's settings except its weights and pinned values.
_KEPT_FROM_RUN = "model.name", "model.revision", "lora.", "data.date", "data.templated"
_FLAGS = {
    "workdir": "a run, whose checkpoint is evaluated",
    "step": "a checkpoint's step, or best (default: the newest)",
    "output": "the folder for the results (default: WORKDIR/eval-STEP, or runs/eval-MODEL)",
}


@exit_on_error("interrupted; there are no results")
def main(argv: Sequence[str] | None = None) -> None:
    settings, flagged, arguments = read_flags(argv, "evaluate", _DESCRIPTION, _FLAGS)
    step = parse_step(arguments.step)
    workdir, output = (x and Path(x).expanduser() for x in (arguments.workdir, arguments.output))
    values, has_preset = flatten(settings), arguments.config != "base"
    given = {
        key.path: values[key.path]
        for key in KEYS.values()
        if key.path in flagged
        or values[key.path] != key.default
        or (has_preset and not key.path.startswith(_KEPT_FROM_RUN))
    }
    if workdir:
        check_workdir(workdir)

    with prepared(machine_config(given)):
        from jgrpo.training.standalone.evaluate import evaluate

        evaluate(given, flagged, workdir, step, output)


if __name__ == "__main__":
    main()
