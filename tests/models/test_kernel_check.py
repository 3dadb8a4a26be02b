import logging
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jgrpo.models import kernel_check
from jgrpo.models.architecture import read_architecture
from jgrpo.models.decoder import Decoder
from jgrpo.ops.attention import Kernel
from jgrpo.system import runtime
from tests import emulation
from tests.models import families


@pytest.mark.parametrize(
    ("platform", "capability", "kernel", "dtype"),
    [
        ("tpu", None, "tpu", "bfloat16"),
        ("gpu", "7.5", "xla", "float16"),
        ("gpu", "8.0", "cudnn", "bfloat16"),
        ("gpu", "12.0", "cudnn", "bfloat16"),
        ("gpu", "gfx942", "xla", "bfloat16"),
    ],
)
def test_what_a_device_gets(platform, capability, kernel, dtype):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert runtime.attention_kernel("auto", jnp.bfloat16, device).name == kernel
    assert runtime.attention_kernel("auto", jnp.float32, device).name != "cudnn"
    assert runtime.attention_kernel("xla", jnp.bfloat16, device).name == "xla"
    assert runtime.compute_dtype("auto", device) == dtype
    assert runtime.paging("auto", jnp.bfloat16, device).kernel == kernel
    assert runtime.paging("auto", jnp.float32, device).kernel != "cudnn"
    assert runtime.paging("xla", jnp.bfloat16, device).kernel == "xla"


@emulation.replacing_cudnn()
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_sound_kernel_is_kept(tiny_model, caplog, dtype):
    caplog.set_level(logging.INFO, "jgrpo")
    model = tiny_model[0].clone(kernel=Kernel("cudnn"), attention_dtype=dtype)
    assert kernel_check.with_checked_kernel(model, 200) == model
    assert "attention: cuDNN; it differs" in caplog.text


@pytest.mark.parametrize(("kernel", "name"), [("tpu", "the fused TPU kernel"), ("cudnn", "cuDNN")])
def test_a_kernel_that_does_not_run_gives_way(tiny_model, caplog, kernel, name):
    model = tiny_model[0].clone(kernel=Kernel(kernel))
    assert kernel_check.with_checked_kernel(model, 64) == tiny_model[0]
    (line,) = caplog.text.splitlines()
    assert f"falls back to blockwise XLA from {name}: it does not run" in line


@pytest.mark.parametrize(("factor", "length"), [(1.01, 70), (jnp.nan, 71)])
def test_a_kernel_with_a_wrong_gradient_gives_way(tiny_model, caplog, factor, length):
    spoil = jax.custom_gradient(lambda x: (x, lambda gradient: gradient * factor))

    def spoilt(queries, keys, values, **settings):
        return emulation.cudnn_stand_in(queries, keys, spoil(values), **settings)

    model = tiny_model[0].clone(kernel=Kernel("cudnn"))
    with emulation.replacing_cudnn(spoilt):
        assert kernel_check.with_checked_kernel(model, length).kernel == Kernel("xla")
    assert "it differs from XLA's path" in caplog.text


@pytest.mark.parametrize("kernel", ["tpu", "cudnn"])
def test_a_paged_kernel_that_does_not_run_gives_way(tiny_model, caplog, kernel):
    model = tiny_model[0].clone(dtype=jnp.bfloat16, paging=emulation.paging_for(kernel))
    assert kernel_check.with_checked_paging(model).paging == emulation.paging_for("xla")
    assert re.search("sampling attention falls back to .* it does not run", caplog.text)


def test_a_paged_kernel_with_a_rounded_logsumexp_gives_way(tiny_model, caplog):
    def rounding(*arguments, **settings):
        mixed, log_mass = emulation.cudnn_stand_in(*arguments, **settings)
        return mixed, jax.lax.reduce_precision(log_mass, exponent_bits=8, mantissa_bits=7)

    model = tiny_model[0].clone(
        dtype=jnp.bfloat16, paging=emulation.paging_for("cudnn")._replace(chunk=8)
    )
    with emulation.replacing_cudnn(rounding):
        assert kernel_check.with_checked_paging(model).paging.kernel == "xla"
    assert "it differs from XLA's path" in caplog.text


@pytest.mark.gpu
def test_the_paged_kernel_on_its_hardware(tiny_model):
    paging = runtime.paging("auto", dtype := jnp.bfloat16, jax.devices()[0])
    assert paging.kernel != "xla", "this needs a TPU, or an NVIDIA GPU from Ampere on"
    agrees, details = kernel_check.try_paging(tiny_model[0].clone(paging=paging, dtype=dtype))
    assert agrees, details


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_the_kernel_on_its_hardware(tmp_path, family):
    kernel = runtime.attention_kernel("auto", dtype := jnp.bfloat16, jax.devices()[0])
    assert kernel.name != "xla", "this needs a TPU, or an NVIDIA GPU from Ampere on"
    architecture = read_architecture(families.write_config(tmp_path, family))
    model = Decoder(architecture, kernel=kernel, attention_dtype=dtype)
    agrees, details = kernel_check.try_kernel(model, 2000)
    assert agrees, details
