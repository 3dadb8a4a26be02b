"""What it takes to lower and to run the paged attention kernels without their hardware."""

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


def cudnn_stand_in(
    query, key, value, q_seqlen, kv_seqlen, page_table_k, page_table_v, mask_type, return_residual
):
    """Computes what cuDNN's paged attention is documented to, since it has no interpret mode."""
    tables = page_table_k, page_table_v
    layout = cudnn.AttentionLayout.BTNH
    cudnn.check_layout(query, key, value, None, q_seqlen, kv_seqlen, None, None, *tables, layout)
    assert (mask_type, return_residual) == (cudnn.MaskType.PADDING, True)
    keys, values = (
        jnp.float32(x[table[:, 0, :, 0]]).reshape(len(query), -1, *x.shape[2:])
        for x, table in zip((key, value), tables, strict=True)
    )
    scores = jnp.einsum("btnh,bsnh->bnts", jnp.float32(query), keys)
    scores = jnp.where(jnp.arange(keys.shape[1]) < kv_seqlen[:, None, None, None], scores, -jnp.inf)
    mixed = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), values)
    mixed *= jnp.arange(query.shape[1])[:, None, None] < q_seqlen[:, None, None, None]
    return mixed.astype(query.dtype), jax.nn.logsumexp(scores, axis=-1)


def replacing_cudnn(kernel=cudnn_stand_in):
    return mock.patch.object(cudnn, "paged_attention", kernel)
