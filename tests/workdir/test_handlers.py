import contextlib
import gc
import os
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from jgrpo.learner.optimizer import TrainState
from jgrpo.workdir.checkpoints import Checkpoints, DamagedError


def test_a_failed_restore_leaves_no_read_to_print_a_traceback(tmp_path, monkeypatch):
    arrays = np.random.default_rng(0).random((32, 2**18), np.float32)
    params = {f"array_{i}": jnp.asarray(array) for i, array in enumerate(arrays)}
    with contextlib.closing(Checkpoints(epath.Path(tmp_path), keep=1)) as checkpoints:
        checkpoints.save(1, TrainState(params, {"count": jnp.zeros(())}), {})
    files = [path for path in (tmp_path / "1/params").rglob("*") if path.is_file()]
    os.truncate(max(files, key=os.path.getsize), 100)

    printed = []
    gc.collect()
    monkeypatch.setattr(sys, "unraisablehook", lambda event: printed.append(repr(event.object)))
    for _ in range(8):  # Other reads are under way at the first failure in most restores, not all.
        with pytest.raises(DamagedError, match="cannot read"):
            checkpoints.arrays(1, "params", params, {})
    time.sleep(0.5)  # An abandoned read becomes garbage once TensorStore has finished it.
    gc.collect()
    assert printed == []
