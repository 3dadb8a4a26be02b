"""`python -m jgrpo.check`: check the attention kernel, and time decoding and the update."""

import argparse
from collections.abc import Sequence

from jgrpo.config.schema import make_config
from jgrpo.system import InputError
from jgrpo.system.errors import exit_on_error
from jgrpo.training.process import prepared


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jgrpo.check",
        description="Check the fused attention kernels, and time decoding and the update on a "
        "random Qwen3-0.6B. It needs no network. The exit status is 1 if a kernel fails.",
    )
    parser.add_argument("--tokens", type=int, help="in a pack (default: 4096; 256 on a CPU)")
    parser.add_argument("--slots", type=int, help="on each device (default: 64; 16 on a CPU)")
    parser.add_argument("--layers", type=int, help="fewer need less memory (default: 28)")
    sizes = vars(parser.parse_args(argv))
    with exit_on_error():
        for name, least in {"tokens": 32, "slots": 1, "layers": 1}.items():
            if sizes[name] is not None and sizes[name] < least:
                raise InputError(f"--{name} must be at least {least}, not {sizes[name]}")
        with prepared(make_config({})):
            from jgrpo.diagnostics.device_check import check_devices

            is_sound = check_devices(**sizes)
        if not is_sound:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
