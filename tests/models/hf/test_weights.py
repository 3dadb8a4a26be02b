import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from jgrpo.models.hf.export import export_model
from jgrpo.system import InputError
from tests import tiny


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_sharded_export_replaces_an_older_one_and_loads(tmp_path, tiny_folder, tiny_model, dtype):
    _, params = tiny_model
    target = shutil.copytree(tiny_folder, tmp_path / "export")
    export_model(params, tiny_folder, target, dtype, max_shard_size=10_000)
    assert not (target / "model.safetensors").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["export"]
    assert len({path.stat().st_mode for path in target.iterdir()}) == 1
    rounded = jax.tree.map(lambda x: x.astype(dtype).astype("float32"), params)
    tiny.assert_trees_close(tiny.load(target)[1], rounded, atol=0)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", None, "lacks 1 of .* model.norm.weight"),
        ("model.norm.bias", np.zeros(32, "f"), "does not use: model.norm.bias"),
        ("model.norm.weight", np.zeros(31, "f"), r"model.norm.weight is F32 \(31,\)"),
        ("model.norm.weight", np.zeros(32, "int8"), "model.norm.weight is I8"),
        ("lm_head.weight", np.zeros((28, 32), "f"), "tie_word_embeddings is set"),
    ],
)
def test_tensors_must_match_the_config(tmp_path, tiny_folder, name, tensor, message):
    file = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load_file(file) | {name: tensor}
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, file)
    with pytest.raises(InputError, match=message):
        tiny.load(file.parent)


def test_a_truncated_file_is_named(tmp_path, tiny_folder):
    file = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cannot read the weights in .*model\.safetensors"):
        tiny.load(file.parent)
