"""The batch source of a GRPO run that trains on an Atropos server's groups."""

from jgrpo.atropos.groups import Limits
from jgrpo.atropos.request_queue import RequestQueue
from jgrpo.atropos.server import serving
from jgrpo.atropos.stream import AtroposStream
from jgrpo.atropos.verdicts import BatchReader
from jgrpo.rollout.filtering import Filter
from jgrpo.system import hosts
from jgrpo.training.builder import Builder
from jgrpo.training.setup.grpo import GrpoSetup


def stream_for(builder: Builder[GrpoSetup], keep: Filter) -> AtroposStream:
    config, setup, queue = builder.config, builder.setup, None
    if config.serves:
        sampler = builder.engine.sampler(setup.sampling, config.seed)
        queue = RequestQueue(sampler, setup.sampling, finishes=not config.stream.inflight_updates)
    vocabulary = setup.model.architecture.vocab_size
    limits = Limits(vocabulary, min(setup.pack_length, setup.model.architecture.context_length))
    reader = BatchReader(config.rollout, config.reward.max_score, setup.tokenizer, keep, limits)
    folder = builder.workdir / "atropos"
    registration = {  # The body of Atropos's /register.
        "wandb_group": folder.resolve().parent.name,
        "wandb_project": "jgrpo",
        "batch_size": reader.batch_size,
        # Environments drop a sequence that reaches this length.
        "max_token_len": config.data.max_prompt_tokens + config.rollout.max_new_tokens + 1,
        "checkpoint_dir": str(folder.resolve()),
        "save_checkpoint_interval": config.checkpoint.every or -1,
        "num_steps": config.num_steps,
    }
    stream = AtroposStream(config.atropos, registration, folder, reader, queue, builder.resources)
    if queue:
        model = config.model.name, queue, setup.tokenizer, setup.style, vocabulary
        hosts.hold(builder.resources, lambda: serving(config.atropos, *model))
    return stream
