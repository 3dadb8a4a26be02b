"""Runs `jgrpo.train` with responses of given lengths: `scripted.py 8,64,20 FLAGS...`.

Responses cycle through the lengths, and EOS does not end a response.
"""

import contextlib
import dataclasses
import runpy
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

from jgrpo.engines.native import engine as native
from jgrpo.engines.protocol import Options, Request
from jgrpo.engines.sampling import Sampling


def force_lengths(lengths: Sequence[int]) -> contextlib.AbstractContextManager:
    class ScriptedBatch(native._Batch):
        def __init__(self, engine: native.NativeEngine, sampling: Sampling, key: Any) -> None:
            super().__init__(engine, dataclasses.replace(sampling, eos_ids=()), key)

        def _options(self, request: Request, index: int) -> Options:
            turn = request.id * self._sampling.group_size + index
            options = super()._options(request, index)
            return options._replace(max_new_tokens=lengths[turn % len(lengths)])

    return mock.patch.object(native, "_Batch", ScriptedBatch)


if __name__ == "__main__":
    with force_lengths([int(length) for length in sys.argv.pop(1).split(",")]):
        runpy.run_module("jgrpo.train", run_name="__main__")
