"""Using a jeton model outside a run: its encoder, and generation with its training mask.

Modules that need transformers are imported inside the functions, so that `--help` is fast.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jgrpo.config.schema import Config, make_config
from jgrpo.config.sections.data import DataConfig, JetonConfig
from jgrpo.data.loading import Loader
from jgrpo.jeton import recipe
from jgrpo.jeton.encoding import Encoder
from jgrpo.models.hf.hub import model_folder
from jgrpo.system import InputError

if TYPE_CHECKING:
    from jgrpo.engines.sampling import Sampling


def encoder_of(config: JetonConfig, data: DataConfig, loader: Loader) -> Encoder:
    from jgrpo.models.architecture import read_architecture

    recipe.check(config)
    architecture = read_architecture(loader.folder)
    if architecture.delta_net and config.reasoning == "jetons":
        raise InputError(
            "jetons hide the prompt from the answer, which this model's linear attention cannot "
            "do: its state holds every earlier token; choose a model that is not a hybrid"
        )
    longest = min(config.max_seq_len, architecture.context_length)
    config = dataclasses.replace(config, max_seq_len=longest)
    return Encoder(config, loader.tokenizer, loader.style, data.prompt_column)


def with_span(sampling: "Sampling", encoder: Encoder, prompt: Sequence[int]) -> "Sampling":
    """Adds the think span's mask to `sampling`, for prompts with the same effort as `prompt`."""
    from jgrpo.engines.sampling import Span

    if encoder.config.reasoning != "jetons":
        return sampling
    span = Span(encoder.span_length(prompt), encoder.config.mode == "span_and_answer")
    return dataclasses.replace(sampling, span=span)


def _config(model: str | Path, values: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """Returns a config of `values` on top of the model's saved settings, and those settings."""
    saved = recipe.saved_recipe(model_folder(str(model)))
    return make_config(saved | values | {"model.name": model}), saved


def load_encoder(model: str | Path, **settings: Any) -> Encoder:
    """Loads an encoder for a custom training loop. Its `tokenizer` may have gained tokens.

    Args:
      model: The hub id or folder of the model, whose weights are not loaded.
      **settings: Keys of `jeton` that affect the encoding; or `prompt_column`, `system_prompt`,
        `system_role`, `chat_template` or `chat_template_kwargs`.
    """
    jeton = "solution_column prompt_template jeton_token tokens_per_jeton effort_base max_seq_len"
    data = "prompt_column system_prompt system_role chat_template chat_template_kwargs"
    sections = dict.fromkeys(jeton.split(), "jeton") | dict.fromkeys(data.split(), "data")
    if unknown := settings.keys() - sections:
        raise InputError(f"an encoder has no {unknown.pop()}; it has {', '.join(sections)}")
    config, _ = _config(model, {f"{sections[k]}.{k}": value for k, value in settings.items()})
    return encoder_of(config.jeton, config.data, Loader(config.data, config.model))


def generate(
    model: str | Path,
    problems: Sequence[str],
    *,
    effort: int = 1,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
) -> list[str]:
    """Returns an answer to each problem, from a model that `jgrpo.jeton.train` has exported."""
    import jax

    from jgrpo.engines.native.cache import with_budget
    from jgrpo.engines.native.engine import NativeEngine
    from jgrpo.engines.protocol import Request, Response, complete
    from jgrpo.engines.sampling import Sizer
    from jgrpo.models.architecture import read_architecture
    from jgrpo.models.devices import make_model
    from jgrpo.models.hf.weights import load_params, param_shapes

    values: dict[str, Any] = {"jeton.effort": effort, "seed": seed}
    values |= {"eval.max_new_tokens": max_new_tokens, "eval.temperature": temperature}
    config, saved = _config(model, values)
    if not saved:
        raise InputError(f"{model} is not an export of python -m jgrpo.jeton.train")
    if isinstance(problems, str) or not all(isinstance(problem, str) for problem in problems):
        raise InputError("problems must be a list of strings")
    loader = Loader(config.data, config.model)
    encoder = encoder_of(config.jeton, config.data, loader)
    if not (prompts := [encoder.prompt(problem, effort) for problem in problems]):
        return []
    architecture = read_architecture(loader.folder)
    decoder = make_model(architecture, config.model, config.mesh, jax.local_devices()[:1])
    sizer = Sizer(config.rollout, decoder, loader.tokenizer)
    sampling = sizer.for_evaluation(config.eval, max(map(len, prompts)), len(prompts))
    sampling = with_budget(decoder, sampling, None, param_shapes(decoder))

    engine = NativeEngine(decoder, loader.tokenizer)
    folder = model_folder(str(model), weights=True)
    engine.set_weights(load_params(folder, param_shapes(decoder)), 0)
    sampler = engine.sampler(with_span(sampling, encoder, prompts[0]), seed)
    requests = [Request(number, prompt, [Response()]) for number, prompt in enumerate(prompts)]
    return [response.text for (response,) in complete(sampler, requests)]
