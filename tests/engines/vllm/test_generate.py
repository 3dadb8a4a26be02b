"""`generate` on a mock server."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jgrpo.rollout import vllm
from jgrpo.system import InputError
from tests import tiny
from tests.models import families

SIZES = {"group_size": 3, "max_prompt_tokens": 4, "max_new_tokens": 6}
PROMPTS, LENGTHS = np.array([[1, 5, 6, 0], [1, 7, 8, 9]]), np.array([3, 4])
KEY = jax.random.key(0)


@pytest.fixture
def server(mocks):
    return mocks(1)[0]


@pytest.fixture
def generate(tiny_folder, server, tmp_path):
    with vllm.connect(tiny_folder, server.url, **SIZES, stop="7", sync_dir=tmp_path) as generate:
        yield generate


@pytest.mark.parametrize("mesh", ["1x1x1", "1x2x2"])
def test_a_scan_sends_each_steps_weights_before_its_prompts(generate, server, tiny_folder, mesh):
    def step(params, key):
        return jax.tree.map(lambda x: x + 1, params), generate(params, key, PROMPTS, LENGTHS)

    params = tiny.load(tiny_folder, mesh)[1]
    _, sampled = jax.jit(lambda p: jax.lax.scan(step, p, jax.random.split(KEY, 3)))(params)
    tokens, logprobs, mask, truncated = map(np.asarray, sampled)
    assert tokens.shape == (3, 2, 3, 6) and not tokens[~mask].any()
    assert (logprobs == -3 * mask).all() and (tokens[0] != tokens[1]).any()
    assert (truncated == (tokens != tiny.VOCABULARY.index("7")).all(-1)).all()
    assert [label[-1] for label, _ in server.served] == list("001122")
    assert {tuple(body["prompt"]) for _, body in server.served} == {(1, 5, 6), (1, 7, 8, 9)}
    for i, loaded in enumerate(server.loaded):
        np.testing.assert_allclose(loaded["model.norm.weight"], params["norm"]["weight"] + i, 1e-6)


def test_a_files_tensors_work_and_none_keeps_them(generate, server, tiny_folder):
    tensors = safetensors.numpy.load_file(tiny_folder / "model.safetensors")
    first = generate(tensors, KEY, PROMPTS, LENGTHS)
    tiny.assert_trees_close(jax.jit(generate)(None, KEY, PROMPTS, LENGTHS), first, 0)
    assert len(server.loaded) == 1 and server.loaded[0].keys() == tensors.keys()


def test_a_vision_tower_is_left_out_under_any_naming(server, tmp_path):
    folder = families.write_model(tmp_path, "mistral3", head_dim=8)
    published = safetensors.numpy.load_file(folder / "model.safetensors")
    renamed = {
        f"model.{name}".replace("language_model.model", "language_model"): x
        for name, x in published.items()
    }
    renamed["lm_head.weight"] = renamed.pop("model.language_model.lm_head.weight")
    with vllm.connect(folder, server.url, **SIZES, sync_dir=tmp_path) as generate:
        for params in (published, renamed, tiny.load(folder)[1]):
            jax.block_until_ready(generate(params, KEY, PROMPTS, LENGTHS))
    del published["vision_tower.bias"]
    tiny.assert_trees_close(server.loaded, [published] * 3, 0)


def test_wrong_names_and_shapes_are_refused_before_anything_is_sent(generate, server, tiny_model):
    params = tiny_model[1]
    for wrong, message in [
        (params | {"norm": {}}, r"model.norm.weight is absent in params, and \(32,\)"),
        (params | {"norm": {"weight": jnp.ones(3)}}, r"model.norm.weight is \(3,\) in params"),
        (params | {"lm_head": params["embed_tokens"]}, "lm_head.weight .* and absent"),
        ([1.0], "params must be a dict"),
    ]:
        with pytest.raises(InputError, match=message):
            jax.jit(generate)(wrong, KEY, PROMPTS, LENGTHS)
    for prompts, lengths in [
        (PROMPTS * 1.0, LENGTHS),
        (PROMPTS, LENGTHS[:1]),
        (np.ones((2, 5), int), LENGTHS),
    ]:
        with pytest.raises(InputError, match="prompts must be integers"):
            generate(params, KEY, prompts, lengths)
    assert not server.loaded


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"temperature": 0}, "above 0"), ({"urls": "localhost"}, "http://"), ({"urls": []}, "URL")],
)
def test_wrong_settings_are_named(tiny_folder, server, wrong, message):
    arguments = {"urls": server.url, **SIZES, **wrong}
    with pytest.raises(InputError, match=message), vllm.connect(tiny_folder, **arguments):
        pass
