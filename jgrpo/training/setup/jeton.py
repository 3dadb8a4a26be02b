"""The setup of a jeton run: everything that is read, checked and sized before the weights load."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence

import jax

from jgrpo.config.schema import Config
from jgrpo.data.accounting import Report
from jgrpo.data.loading import warn_about
from jgrpo.data.mixture import Mixture
from jgrpo.data.problem import Problem
from jgrpo.data.readers.dispatch import open_source
from jgrpo.data.rows.transforms import Transforms
from jgrpo.data.source import Source, parse_sources
from jgrpo.engines.sampling import Sizer
from jgrpo.jeton import recipe
from jgrpo.jeton.api import encoder_of, with_span
from jgrpo.jeton.encoding import Encoder
from jgrpo.jeton.packing import Packer
from jgrpo.jeton.rows import Pipeline
from jgrpo.models.hf.hub import JETON_FIELD
from jgrpo.system import InputError, log
from jgrpo.training.cadence import Epoch, epochs_of, schedule_of
from jgrpo.training.setup.algorithm import algorithm_of
from jgrpo.training.setup.grpo import RunSetup
from jgrpo.training.setup.model import make_loader, setup_model

_MAX_PIECES_PER_PACK = 32  # Each piece holds a hidden state of every aligned layer.


@dataclasses.dataclass(frozen=True, kw_only=True)
class JetonSetup(RunSetup):
    pipeline: Pipeline | None
    seats: int  # The most pieces in one pack.
    layers: tuple[int, ...]

    @property
    def packer(self) -> Packer:
        return Packer(self.pack_length, self.microbatch_rows, self.seats)


def make_setup(config: Config, devices: Sequence[jax.Device]) -> JetonSetup:
    loader, jeton = make_loader(config), config.jeton
    loader.style = loader.style._replace(keeps_templated=False)  # The encoder adds the template.
    tokenizer, style = loader.tokenizer, loader.style
    current = recipe.recipe_of(jeton, config.data, style)
    is_custom = style.own_template not in (None, tokenizer.chat_template)
    used = current | ({"data.chat_template": config.data.chat_template} if is_custom else {})
    recipe.compare(recipe.saved_recipe(loader.folder), used, only_evaluates=config.num_steps == 0)
    if style.overlong.startswith("truncate"):
        raise InputError("jeton training truncates nothing; set data.overlong to drop or error")
    held_out = loader.load(config.data.eval, "eval") if config.data.eval else Mixture([])
    warn_about(held_out, "data.eval")

    # This adds tokens, so it comes after loading the data: the data cache's key ignores them.
    encoder = encoder_of(jeton, config.data, loader)
    base = setup_model(config, loader, devices)
    base, model = dataclasses.replace(base, export_fields={JETON_FIELD: current}), base.model
    if tokenizer.added:
        added = ", ".join(tokenizer.added)
        if base.lora:
            raise InputError(f"the tokenizer lacks {added}, and LoRA cannot train new embeddings")
        log.info("new tokens: %s; the model has %d", added, model.architecture.vocab_size)
    if config.export.format == "adapter":
        raise InputError("an adapter cannot hold jeton's settings; use export.format=model")

    is_too_long = jeton.effort > 1 and jeton.effort * jeton.effort_base > jeton.max_seq_len
    if config.data.train and is_too_long:
        log.warning("no row within jeton.max_seq_len can train effort %d", jeton.effort)
    problems = [
        dataclasses.replace(problem, tokens=tuple(encoder.prompt(_question(problem), jeton.effort)))
        for problem in held_out
    ]
    sampling = None
    if problems:
        longest = max(len(problem.tokens) for problem in problems)
        sizer = Sizer(config.rollout, model, tokenizer)
        sampling = sizer.for_evaluation(config.eval, longest, len(problems))
        sampling = with_span(sampling, encoder, problems[0].tokens)

    pipeline, rows, identity = None, 0, None
    if config.data.train:
        pipeline, rows, identity = _pipeline(config, encoder, frozenset(held_out.keys.tolist()))
    encoding = current, style.template, encoder.columns, config.data.transform
    identity = identity, encoding, jeton.shuffle_buffer
    return JetonSetup(
        **vars(base),
        algorithm=algorithm_of(config, base.trained_shapes),
        held_out=held_out,
        pack_length=_pack_length(config, longest := encoder.config.max_seq_len),
        update_tokens=jeton.batch_size * longest,
        length_keys="--config.jeton.max_seq_len",
        epoch=(epoch := Epoch(rows, jeton.batch_size)),
        prompts_sha256=hashlib.sha256(ascii(identity).encode()).hexdigest(),
        answers_sha256=[],
        schedule=schedule_of(config, epoch),
        pipeline=pipeline,
        eval_problems=problems,
        eval_sampling=sampling,
        seats=min(jeton.batch_size, _MAX_PIECES_PER_PACK),
        layers=_layers(config, model.architecture.layers),
    )


def _question(problem: Problem) -> str:
    if not isinstance(problem.prompt, str) and len(problem.prompt) > 1:
        raise InputError(f"{problem.origin}: jetons take one question, not a chat of several turns")
    return problem.question


def _source(config: Config) -> Source:
    source, *more = parse_sources(config.data.train)
    if more or source.amount != 1 or isinstance(source.amount, int):
        raise InputError(
            "jeton training streams one source, with no mixture, fraction or count; a pattern "
            "names several files"
        )
    if source.answer_column or source.verifier or source.prompt_column:
        raise InputError("set the columns with data.prompt_column and jeton.solution_column")
    return source


def _pipeline(
    config: Config, encoder: Encoder, held_out: frozenset[int]
) -> tuple[Pipeline, int, object]:
    """Returns the pipeline, its row count (0 if the run is in steps), and the data's identity."""
    source, epochs, report = _source(config), epochs_of(config), Report()
    reader = open_source(source, "train", encoder.columns, held_out)
    if epochs and reader.identity is None:
        raise InputError("a stream has no known length; set num_steps")
    rows, transforms = reader.rows(report), Transforms(config.data.transform)
    first = list(itertools.islice(rows, 100))
    kept = (transforms.apply(row, Report()) for row in first)
    columns = {name: None for values in kept for name in values or ()}
    keys = "data.prompt_column", "jeton.solution_column"
    for key, name in zip(keys, encoder.columns, strict=True):
        if columns and name not in columns:
            raise InputError(
                f"{source.name} has no column {name!r}, only {', '.join(columns)}; set {key}"
            )
    if not first:
        raise InputError(f"{source.name} has no rows")
    count = len(first) + sum(1 for _ in rows) if epochs else 0
    for line in report.warnings():
        log.warning("data.train: %s", line)
    pipeline = Pipeline(reader, config.data.transform, encoder, config.seed, epochs, held_out)
    return pipeline, count, (reader.identity or [row.values for row in first], source.options)


def _pack_length(config: Config, longest: int) -> int:
    length = config.trainer.pack_length or longest
    if length < longest:
        raise InputError(f"trainer.pack_length ({length}) is below jeton.max_seq_len ({longest})")
    return length


def _layers(config: Config, count: int) -> tuple[int, ...]:
    setting, layers = config.jeton.layers, range(count)
    try:
        named = layers if setting == "all" else [layers[int(n)] for n in setting.split(",")]
    except (ValueError, IndexError):
        raise InputError(
            f"jeton.layers must be all, or numbers from {-count} to {count - 1} with commas "
            f"between them, not {setting!r}"
        ) from None
    aligns = config.jeton.alignment_weight and config.jeton.reasoning == "jetons"
    return tuple(sorted(set(named))) if aligns else ()
