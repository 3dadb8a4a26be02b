"""`python -m jgrpo.check`: measure the devices, and write a table of the results."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from jgrpo.diagnostics.checkup.runner import Options, check_devices
from jgrpo.system import InputError
from jgrpo.system.errors import exit_on_error


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jgrpo.check",
        description="Check the fused attention kernels, time decoding and the update on a random "
        "Qwen3-0.6B, and kill and resume a run. It needs no network, and ends within 8 minutes. "
        "The exit status is 1 if anything fails.",
    )
    parser.add_argument(
        "--tokens", type=int, help="in a pack (default: 16384, or as many as fit; 256 on a CPU)"
    )
    parser.add_argument("--slots", type=int, help="on each device (default: 128; 16 on a CPU)")
    parser.add_argument("--layers", type=int, help="of the model (default: 28, or as many as fit)")
    parser.add_argument(
        "--output", type=Path, help="the table's file (default: runs/check-DATE-TIME.md)"
    )
    sizes = vars(parser.parse_args(argv))
    output = sizes.pop("output")
    with exit_on_error():
        for name, least in {"tokens": 32, "slots": 1, "layers": 1}.items():
            if sizes[name] is not None and sizes[name] < least:
                raise InputError(f"--{name} must be at least {least}, not {sizes[name]}")
        if not check_devices(Options(**sizes), output):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
