"""What it takes to lower and to run the attention kernels without their hardware."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged

from jgrpo.system import runtime


def paging_for(kernel):
    """Returns the KV cache's sizes on an accelerator."""
    plain = runtime.paging("xla", jnp.bfloat16, SimpleNamespace(platform="gpu"))
    return plain._replace(kernel=kernel)


@contextlib.contextmanager
def lowering():
    """Answers what the kernels ask while they are lowered: cuDNN's version, and which TPU."""
    tpu_info = sys.modules[pltpu.TpuInfo.__module__]
    with (
        mock.patch.object(cudnn, "check_cudnn_version", return_value=91000),
        mock.patch.object(tpu_info, "get_device_kind", return_value="TPU v6 lite"),
        mock.patch.object(tpu_info, "get_num_device_cores", return_value=1),
    ):
        yield


class _View:
    """A buffer's contents, with the methods of a reference to it."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def __getitem__(self, index):
        return self.array[index]

    def reshape(self, *shape):
        return _View(self.array.reshape(*shape))

    def bitcast(self, dtype):
        return _View(pltpu.bitcast(self.array, dtype))


@contextlib.contextmanager
def interpreting_the_tpu():
    """Runs the TPU's kernel in JAX's interpreter, and makes up for two things that it lacks.

    It cannot reshape a reference, and it misjudges the bounds of a masked store of rank 3.
    """

    def wait(self, real=ragged.MultiPageAsyncCopyDescriptor.wait):
        return _View(real(self)[...])

    def store(ref, value, mask):
        ref[...] = jnp.where(mask, value, ref[...])

    with (
        mock.patch.object(ragged.MultiPageAsyncCopyDescriptor, "wait", wait),
        mock.patch.object(ragged.pltpu, "store", store),
        pltpu.force_tpu_interpret_mode(),
    ):
        yield


def cudnn_stand_in(*inputs, implementation, real=jax.nn.dot_product_attention, **settings):
    """JAX's own XLA version of the call, in float32, since cuDNN has no interpret mode."""
    assert implementation == "cudnn"
    return real(*(x.astype(jnp.float32) for x in inputs), implementation="xla", **settings)


def replacing_cudnn(kernel=cudnn_stand_in):
    return mock.patch.object(jax.nn, "dot_product_attention", kernel)
