"""A random model small enough to train in a test, and plain references to compare with."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
import transformers

from jgrpo.config.sections.model import MeshConfig
from jgrpo.models.architecture import read_architecture
from jgrpo.models.decoder import Decoder, forward, init_params, output_head
from jgrpo.models.devices import make_mesh
from jgrpo.models.hf.export import export_model
from jgrpo.models.hf.weights import load_params, param_shapes
from jgrpo.models.layout import Layout

PAD_AND_EOS, BOS, END_OF_TURN = 0, 1, 2
VOCABULARY = ["</s>", "<s>", "<end>", "<unk>", *"0123456789 +=abc:\nusert", "ab"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "bos_token_id": BOS,
    "eos_token_id": PAD_AND_EOS,
}


def write_config(folder, template=TEMPLATE, **fields):
    """Writes a model folder without weights.

    The tokenizer adds a BOS, pads with EOS, and knows only one of the model's two EOS tokens.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    generation = {"eos_token_id": [PAD_AND_EOS, END_OF_TURN]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    ids = {token: i for i, token in enumerate(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("a", "b")], unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    core.add_special_tokens(VOCABULARY[:4])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def write_chatml_config(folder, template=CHATML, **fields):
    """Writes a model folder without weights, with a byte-level ChatML tokenizer.

    As in a base model, `<|im_end|>` is not an EOS token.
    """
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<answer>"]
    vocabulary = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    folder.mkdir(parents=True, exist_ok=True)
    fields |= {"vocab_size": len(vocabulary), "bos_token_id": None}
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(vocabulary)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[0])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def write_model(folder, write_config=write_config, **fields):
    source = write_config(folder / "source", **fields)
    params = init_params(read_architecture(source), jax.random.key(0))
    export_model(perturbed(params, 0.1), source, folder / "model", "float32")
    return folder / "model"


def perturbed(params, scale, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + np.float32(rng.normal(0, scale, x.shape)), params)


def load(folder, mesh="1x1x1"):
    architecture, sizes = read_architecture(folder), MeshConfig(*map(int, mesh.split("x")))
    model = Decoder(architecture, layout=Layout(make_mesh(sizes, architecture, jax.devices())))
    return model, load_params(folder, param_shapes(model))


def logits(model, params, tokens):
    """Returns the logits of a single sequence under a causal mask."""
    count = len(tokens)
    inputs = jnp.asarray(tokens), jnp.arange(count), jnp.full(count, count)
    hidden, _ = forward(model, params, *(x[None] for x in inputs))
    return hidden[0] @ output_head(model, params).T


def sorted_support(logits, distribution):
    """Returns a mask of the logits that top-k and top-p keep, found by sorting.

    The logits must already be divided by the temperature.
    """
    ordered = -np.sort(-np.asarray(logits, np.float64), axis=-1)
    lowest = ordered[..., : distribution.top_k or None][..., -1:]
    ordered = np.where(ordered >= lowest, ordered, -np.inf)
    probabilities = np.exp(ordered - ordered[..., :1])
    probabilities /= probabilities.sum(-1, keepdims=True)
    is_kept = (probabilities.cumsum(-1) - probabilities < distribution.top_p) | (
        distribution.top_p == 1
    )
    return np.asarray(logits) >= np.where(is_kept & (ordered >= lowest), ordered, np.inf).min(
        -1, keepdims=True
    )


def export_for(platform, jitted, *arguments):
    """Returns a jitted function's StableHLO text, for a platform that need not be present."""
    # JAX promises no stable format for these kernels, which matters only to a saved program.
    kernels = "Softmax", "ScaleBiasSoftmax", "ScaleBiasSoftmaxBackward"
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(f"__cudnn$fmha{k}") for k in kernels]
    export = jax.export.export(jitted, platforms=[platform], disabled_checks=unchecked)
    return export(*arguments).mlir_module()


def assert_trees_close(actual, expected, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), actual, expected)
