"""Converting Atropos's groups to the verdicts that the loop trains on and records."""

import collections
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jgrpo.atropos.groups import Limits, Reason, RejectedError, Trajectory, read_group
from jgrpo.batching.packing import Sample
from jgrpo.config.sections.rollout import RolloutConfig
from jgrpo.data.iterator import Draw
from jgrpo.data.problem import Problem
from jgrpo.engines.endings import text_of
from jgrpo.engines.protocol import Reply, Response
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.rollout.batch_source import Rollouts
from jgrpo.rollout.filtering import Filter, Verdict
from jgrpo.rollout.metrics import batch_metrics
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.system import log


def shared_length(trajectories: Sequence[Trajectory]) -> int:
    """Returns the length of the common prefix, up to the first token that any trains on."""
    first = trajectories[0].tokens
    length = min(len(other.tokens) for other in trajectories) - 1  # No response is empty.
    for other in trajectories:
        differs = (other.tokens[:length] != first[:length]) | other.is_trained[:length]
        length = int(differs.argmax()) if differs.any() else length
    return length


class BatchReader(NamedTuple):
    rollout: RolloutConfig
    max_score: float
    tokenizer: Tokenizer
    filter: Filter
    limits: Limits

    @property
    def batch_size(self) -> int:
        """The number of sequences in a batch."""
        return self.rollout.prompts_per_step * self.rollout.group_size

    def read(self, groups: Sequence[Any], step: int) -> Rollouts:
        """Converts a batch. Unusable groups are skipped, and counted by their reason."""
        usable, rejected = [], collections.Counter[str]()
        for number, group in enumerate(groups):
            try:
                usable.append(self._scored(group, f"batch {step}, group {number}"))
            except RejectedError as error:
                rejected[error.reason] += 1
                if rejected[error.reason] == 1:
                    log.warning("rejected group %d of batch %d: %s", number, step, error)
        estimates = self.filter.advantages([scored for scored, _ in usable], step)
        verdicts, first_id = [], (step - 1) * self.batch_size
        for (scored, sequences), estimated in zip(usable, estimates, strict=True):
            verdicts.append(self._verdict(scored, sequences, estimated, first_id))
            first_id += len(sequences)
        samples = [sample for verdict in verdicts for sample in verdict.samples]
        missing = sum(np.isnan(np.take(s.logprobs, s.trained)).sum() for s in samples)
        trained = sum(verdict.outcome == "trained" for verdict in verdicts)
        metrics = batch_metrics(verdicts, self.batch_size) | {
            "groups/trained": trained,
            "groups/filtered": len(verdicts) - trained,
            "groups/rejected": rejected.total(),
            **{f"groups/rejected_{name}": rejected[name] for name in typing.get_args(Reason)},
            "tokens/without_logprob": int(missing),
        }
        return Rollouts(verdicts, metrics)

    def _scored(self, group: Any, origin: str) -> tuple[ScoredGroup, list[Trajectory]]:
        sequences = read_group(group, self.limits, temperature=self.rollout.temperature)
        if not any(trajectory.is_trained.any() for trajectory in sequences):
            raise RejectedError("masks", "its masks leave no token to train on")
        start = shared_length(sequences)
        prompt = tuple(sequences[0].tokens[:start].tolist())
        source = f"env{group['env_id']}" if type(group.get("env_id")) is int else "env"
        problem = Problem(self.tokenizer.decode(prompt), {}, origin, source, tokens=prompt)
        responses = [self._response(trajectory, start) for trajectory in sequences]
        scores = [trajectory.score for trajectory in sequences]
        return ScoredGroup(problem, responses, scores, self.max_score), sequences

    def _verdict(
        self,
        scored: ScoredGroup,
        sequences: list[Trajectory],
        estimated: list[float],
        first_id: int,
    ) -> Verdict:
        start, default = len(scored.problem.tokens), self.rollout.temperature
        samples = [
            _sample(trajectory, start, estimate, default) if trajectory.is_trained.any() else None
            for trajectory, estimate in zip(sequences, estimated, strict=True)
        ]
        advantages = [sample.mean_advantage if sample else 0.0 for sample in samples]
        kept = list(filter(None, samples))
        outcome = self.filter.outcome(scored, advantages, kept)
        ids = range(first_id, first_id + len(sequences))
        draw = Draw(scored.problem, -1, 0, first_id, ids, is_padding=False)
        return Verdict(draw, scored, advantages, outcome, kept if outcome == "trained" else [])

    def _response(self, trajectory: Trajectory, start: int) -> Response:
        """Builds a response. Atropos gives no finish reason, so a final EOS counts as "stop"."""
        tokens, is_trained = trajectory.tokens[start:].tolist(), trajectory.is_trained[start:]
        edges = np.flatnonzero(np.diff(np.r_[True, is_trained, True])).reshape(-1, 2).tolist()
        eos = self.tokenizer.eos_ids
        has_stopped = any(token in eos for token in tokens[-2:])  # Templates add a line break.
        return Response(
            tokens,
            np.nan_to_num(trajectory.logprobs[start:]).tolist(),
            "stop" if has_stopped else "length",
            text_of(self.tokenizer, tokens, eos),
            replies=[Reply(begin, end, "", ()) for begin, end in edges],
        )


def _sample(trajectory: Trajectory, start: int, estimated: float, temperature: float) -> Sample:
    """Builds a sample, without the tokens after the last trained one: they cannot matter."""
    kept = slice(start, np.flatnonzero(trajectory.is_trained)[-1] + 1)
    advantage = trajectory.advantage(estimated)
    return Sample(
        trajectory.tokens[kept].tolist(),
        trajectory.logprobs[kept].tolist(),
        advantage[kept].tolist() if isinstance(advantage, np.ndarray) else advantage,
        trajectory.is_trained[kept].tolist(),
        trajectory.temperature / temperature,
    )
