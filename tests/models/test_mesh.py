"""Results on meshes of eight simulated devices, compared with those on one device."""

import functools
import math
import re

import jax
import numpy as np
import pytest

from jgrpo.batching.feed import PackFeed
from jgrpo.batching.packing import Group, Packer, Sample
from jgrpo.config.sections.model import MeshConfig
from jgrpo.config.sections.update import OptimizerConfig
from jgrpo.engines.native import cache, decoding
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.native.inputs import idle_slots
from jgrpo.engines.protocol import Request, Response
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.gradient import PolicyModel, accumulator
from jgrpo.learner.optimizer import Optimizer, apply_gradient, init_state
from jgrpo.models.architecture import read_architecture
from jgrpo.models.devices import make_mesh
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import param_shapes, to_mesh
from jgrpo.models.layout import zeros
from jgrpo.ops.attention import Kernel
from jgrpo.ops.losses import Objective, Totals
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError
from tests import emulation, tiny

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DISTRIBUTION = Distribution(temperature=0.8, top_p=0.9)
SAMPLING = Sampling(
    distribution=DISTRIBUTION,
    group_size=4,
    max_new_tokens=150,
    eos_ids=(tiny.PAD_AND_EOS,),
    slots=16,
    max_prompts=7,
    max_prompt_tokens=16,
)


@functools.cache
def loss_and_gradient(folder, mesh, kernel):
    model, params = tiny.load(folder, mesh)
    rng = np.random.default_rng(0)

    def tokens():
        return rng.integers(len(tiny.VOCABULARY), size=rng.integers(1, 14)).tolist()

    def sample():
        return Sample(own := tokens(), [-3.0] * len(own), rng.normal())

    groups = [Group(tokens(), [sample() for _ in range(4)]) for _ in range(11)]
    policy = PolicyModel(model.clone(kernel=kernel), DISTRIBUTION, logit_chunk=16)
    gradient, loss = zeros(param_shapes(model)), 0.0
    for packs in PackFeed(
        model.layout, Packer.for_updates(length=40, rows=model.layout.replicas)
    ).microbatches(groups):
        batch = packs, None, None, Totals(300.0, 44.0)
        gradient, metrics = accumulator(policy, Objective())(params, before := gradient, *batch)
        assert all(x.is_deleted() for x in jax.tree.leaves(before))
        loss += float(metrics["loss"])
    return loss, gradient


@functools.cache
def samples(folder, mesh):
    model, params = tiny.load(folder, mesh)
    engine = NativeEngine(model, Tokenizer(folder))
    engine.set_weights(params, 0)
    sampler, results = engine.sampler(SAMPLING, seed=0), []
    for i in range(7):
        sampler.submit(Request(i, [1, *range(4, 5 + 2 * i)], [Response()] * 4))
    while len(results) < 7:
        results += sampler.step()
    return [response for _, group, _ in sorted(results) for response in group]


def bytes_on_a_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


@emulation.replacing_cudnn()
@pytest.mark.parametrize(
    ("mesh", "kernel"),
    [
        slow("8x1x1", Kernel()),
        slow("1x8x1", Kernel()),
        ("2x2x2", Kernel()),
        slow("2x2x2", Kernel("cudnn", 16)),
    ],
)
def test_a_mesh_gives_one_devices_loss_and_gradient(tiny_folder, mesh, kernel):
    ours, expected = (
        loss_and_gradient(tiny_folder, mesh, kernel),
        loss_and_gradient(tiny_folder, "1x1x1", Kernel()),
    )
    assert min(abs(expected[0]), np.abs(expected[1]["norm"]["weight"]).max()) > 0.01
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True)
    print(f"largest difference: {max(np.abs(np.subtract(*pair)).max() for pair in pairs):.1e}")
    tiny.assert_trees_close(ours, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["8x1x1", "1x8x1", "2x2x2"])
def test_a_mesh_gives_one_devices_samples(tiny_folder, mesh, capfd):
    expected = samples(tiny_folder, "1x1x1")
    assert max(len(response.tokens) for response in expected) > 128
    for ours, theirs in zip(samples(tiny_folder, mesh), expected, strict=True):
        assert ours.tokens == theirs.tokens
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, rtol=0, atol=1e-5)
    # XLA prints this word when it needlessly replicates a whole array.
    assert "Involuntary" not in capfd.readouterr().err


@pytest.mark.parametrize(("mesh", "parts"), [slow("8x1x1", 1), slow("1x8x1", 8), ("2x2x2", 4)])
def test_each_device_holds_its_part_and_an_update_reuses_it(tiny_folder, tiny_model, mesh, parts):
    leaves = jax.tree.leaves(tiny_model[1])
    expected = sum(x.nbytes // (parts if x.ndim == 2 else 1) for x in leaves)
    model, params = tiny.load(tiny_folder, mesh)
    _, gradient = loss_and_gradient(tiny_folder, mesh, Kernel())
    adamw = Optimizer.of(OptimizerConfig())
    before = init_state(adamw, params, model.layout)
    state = apply_gradient(adamw, model.layout, before, gradient, 0.1)
    for tree in (gradient, state.params, state.moments.mu, state.moments.nu):
        assert bytes_on_a_device(tree) == expected
    assert all(x.is_deleted() for x in jax.tree.leaves(before))
    caches = zeros(cache.shapes(model, SAMPLING))
    assert 8 * bytes_on_a_device(caches) == sum(x.nbytes for x in jax.tree.leaves(caches))


def test_decoding_gathers_neither_a_weight_nor_a_cache(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    model, params = tiny.load(tiny.write_model(tmp_path, **sizes), "2x2x2")
    model = decoding.sampling_model(model)
    slots = idle_slots(model, SAMPLING, SAMPLING.slots)
    inputs = jax.random.key(0), cache.shapes(model, SAMPLING), slots, 1
    text = decoding.decode.lower(model, SAMPLING, params, *inputs).compile().as_text()
    shapes = re.findall(r"\[([\d,]+)\]\S* all-gather\(", text)
    smallest_weight = 128 * 256 // 2  # The size of k_proj on each of the two tensor ranks.
    assert 0 < max(math.prod(map(int, shape.split(","))) for shape in shapes) < smallest_weight


def test_weights_are_read_a_shard_at_a_time(tiny_folder):
    like = param_shapes(tiny.load(tiny_folder, "2x2x2")[0])["layers.0"]["mlp"]["up_proj"]["weight"]
    whole, read = np.arange(48 * 32).reshape(48, 32), set()

    class Source:
        def __getitem__(self, index):
            read.add(whole[index].shape)
            return whole[index]

    np.testing.assert_array_equal(to_mesh(Source(), like), whole)
    assert read == {(24, 16)}


@pytest.mark.parametrize(
    ("devices", "given", "shape"),
    [
        (1, {}, (1, 1, 1)),
        (8, {}, (1, 8, 1)),
        (6, {}, (3, 2, 1)),
        (8, {"tensor": 2}, (1, 4, 2)),
        (8, {"fsdp": 1}, (8, 1, 1)),
        (8, {"data": 1, "fsdp": 2, "tensor": 1}, (1, 2, 1)),
    ],
)
def test_the_default_mesh(tiny_model, devices, given, shape):
    mesh = make_mesh(MeshConfig(**given), tiny_model[0].architecture, jax.devices()[:devices])
    assert mesh.devices.shape == shape


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tensor": 4}, r"mesh.tensor \(4\) does not divide .* num_key_value_heads \(2\)"),
        ({"fsdp": 8}, r"mesh.fsdp x mesh.tensor \(8\) does not divide .* hidden_size \(36\)"),
        ({"data": 3}, "there are 8 devices"),
        ({"data": 4, "fsdp": 4, "tensor": 1}, "there are 8 devices"),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused_with_those_that_do(tmp_path, given, cause):
    architecture = read_architecture(tiny.write_config(tmp_path, hidden_size=36, head_dim=8))
    with pytest.raises(InputError, match=f"{cause}.* work: 2x4x1, 4x2x1, 8x1x1, 2x2x2, 4x1x2$"):
        make_mesh(MeshConfig(**given), architecture, jax.devices())
