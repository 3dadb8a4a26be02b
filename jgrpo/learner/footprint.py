"""The working memory of the decoder's passes on one device, by formula and without compiling.

The multiples of each width follow the buffers that XLA's CPU compiler assigns.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jgrpo.models.decoder import Decoder, Params


class Sizes(NamedTuple):
    """The keys of `trainer` that trade the update's memory for its speed."""

    microbatch_size: int
    remat: bool
    logit_chunk: int
    lanes: int = 1


class Footprint:
    """Gives bytes beyond a program's arguments. `params` has the shapes of all of the weights."""

    def __init__(self, model: Decoder, params: Params) -> None:
        arch, mesh = model.architecture, model.layout.mesh
        self._arch, self._fsdp, self._tensor = arch, mesh.shape["fsdp"], mesh.shape["tensor"]
        self._is_lora, self._width = bool(model.lora_scale), jnp.dtype(model.dtype).itemsize
        self._on_cpu = model.layout.device.platform == "cpu"
        leaves = jax.tree.leaves([params[f"layers.{i}"] for i in range(arch.layers)])
        matrices, stacks = ([x for x in leaves if x.ndim == rank] for rank in (2, 3))
        stacks = stacks if arch.experts else []  # A convolution's few weights have three axes too.
        # Of a mean layer. Matrices are gathered over the fsdp axis, and stacks of experts are not.
        self.layer_weights = sum(x.size for x in matrices) / arch.layers / self._tensor
        self.expert_weights = sum(x.size for x in stacks) / arch.layers / self._tensor / self._fsdp
        self.head_weights = arch.vocab_size * arch.hidden_size / self._tensor
        self._is_cast = max(matrices, key=lambda x: x.size).dtype != model.dtype

    def gradient(self, sizes: Sizes, length: int) -> int:
        """For a micro-batch of packs that have `length` tokens."""
        tokens, layers = sizes.microbatch_size * length, self._arch.layers
        weights = self._width * self.layer_weights  # A layer's, gathered and rounded for products.
        head = self._head(sizes, length) + self._head_gradient()
        backward = self._backward(tokens) + 4 * self.layer_weights * (not self._is_lora)
        # A CPU sets out every layer's gradient of the experts at once.
        stacks = 4 * self.expert_weights * (layers if self._on_cpu else 1) * (not self._is_lora)
        if not sizes.remat:
            kept = self._kept(tokens) + weights * (self._is_cast or self._fsdp > 1)
            in_one_layer = backward / 5 + stacks + self._mixing(tokens)
            return math.ceil(layers * kept + max(head, in_one_layer))
        backward += weights * (self._fsdp > 1) + stacks + 0.8 * self._mixing(tokens)
        at_the_start = layers * 4 * tokens * self._arch.hidden_size + max(head, backward)
        if self._is_lora or not self._on_cpu:
            return math.ceil(at_the_start)
        # The CPU's compiler adds a micro-batch's gradient to the sum only once it has all of it.
        whole = layers * self.layer_weights + self.head_weights * self._arch.tied
        return math.ceil(max(at_the_start, 4 * whole / self._fsdp + backward))

    def scoring(self, sizes: Sizes, length: int) -> int:
        """For the logprobs of a micro-batch, with no gradient."""
        layers = self.forward(sizes.microbatch_size * length)
        return math.ceil(max(layers, self._head(sizes, length)))

    def forward(self, tokens: int) -> int:
        """For the layers alone, each of which frees its activations."""
        return math.ceil(self._kept(tokens) / 2 + self._mixing(tokens) / 4)

    def _kept(self, tokens: int) -> float:
        """The activations that one layer keeps for the backward pass."""
        arch = self._arch
        queries, keys = arch.heads * arch.head_size, arch.key_heads * arch.head_size
        mlp, sparse = arch.mean_mlp_size, len(arch.sparse_layers) / arch.layers
        attention = 2.5 * queries + 2 * keys + 1.7 * (queries + keys) * arch.qk_norm
        attention += 3 * queries * arch.has_output_gate
        if net := arch.delta_net:
            share = len(net.layers) / arch.layers
            attention += share * (net.channels + 6 * net.values - attention)
        split = 2 * mlp + attention
        # The experts keep only their input, but that of the whole fsdp group.
        in_float32 = (3 + sparse * self._fsdp) * arch.hidden_size + split / self._tensor
        inputs_of_products = 2 * arch.hidden_size + (mlp + queries) / self._tensor
        return tokens * (4 * in_float32 + self._width * inputs_of_products)

    def _mixing(self, tokens: int) -> float:
        """What a linear layer's backward pass computes again, for its chunks and their gradient."""
        net = self._arch.delta_net
        width = 6 * net.channels + 35 * net.values if net else 0
        return 4 * tokens * width / self._tensor

    def _backward(self, tokens: int) -> float:
        """One layer's activations, and the gradients of those that are in use."""
        return 1.3 * self._kept(tokens)

    def _head(self, sizes: Sizes, length: int) -> float:
        """A chunk's logits, the hidden states of a whole fsdp group, and the rounded head."""
        logits = min(sizes.logit_chunk, length) * self._arch.vocab_size / self._tensor
        states = 2 * self._fsdp * length * self._arch.hidden_size
        rounded = self._width * self.head_weights / self._fsdp * self._is_cast
        return 4 * sizes.microbatch_size * (1.2 * logits + states) + rounded

    def _head_gradient(self) -> float:
        """The running sum, one chunk's part of it, and a transposed copy of a rounded head."""
        copies = 0 if self._is_lora else 2 * 4 + self._width * self._is_cast
        return copies * self.head_weights / self._fsdp
