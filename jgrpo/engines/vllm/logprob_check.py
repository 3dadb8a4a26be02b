"""The last start-up check: with the same weights, a server's logprobs must be the trainer's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jgrpo.batching.packing import Group, Sample
from jgrpo.engines.protocol import Request, Response, Result
from jgrpo.engines.vllm.completions import Completer
from jgrpo.engines.vllm.fleet import Fleet
from jgrpo.engines.vllm.requirements import Requirements
from jgrpo.models.decoder import Params
from jgrpo.system import InputError, log

_RESPONSES, _TOKENS = 4, 32


class ServerSample(NamedTuple):
    """What one server sampled."""

    url: str
    dtype: str
    remedy: str
    groups: list[Group]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogprobCheck:
    required: Requirements
    prompts: Sequence[Sequence[int]]
    max_new_tokens: int
    max_mismatch: float | None
    mismatch: Callable[[Params, Sequence[Group]], float]  # Mean |trainer's - server's logprob|.

    def sample(self, fleet: Fleet) -> list[ServerSample]:
        settings = self.required.distribution, min(_TOKENS, self.max_new_tokens)
        completer = Completer(fleet, *settings, records_experts=self.required.records_experts)
        requests = [Request(i, p, [Response()] * _RESPONSES) for i, p in enumerate(self.prompts)]
        futures = {m: [completer.submit(r, only=m) for r in requests] for m in fleet.members}
        fleet.wait(lambda: all(future.done() for pending in futures.values() for future in pending))
        fleet.is_starting = False
        samples = []
        for member, pending in futures.items():
            groups = [self._group(future.result()) for future in pending]
            remedy = self.required.remedy(member.server)
            samples.append(ServerSample(member.server.url, member.dtype, remedy, groups))
        return samples

    def _group(self, result: Result) -> Group:
        if result.error:
            raise InputError(f"a request was refused by {result.error}")
        samples = [Sample(r.tokens, r.logprobs, 0, experts=r.experts) for r in result.responses]
        return Group(self.prompts[result.id], samples)

    def judge(self, params: Params, sample: ServerSample) -> None:
        url, dtype, remedy, groups = sample
        usual = 0.002 if dtype == self.required.dtype == "float32" else 0.1
        limit = self.max_mismatch or usual / min(self.required.distribution.temperature, 1)
        difference = self.mismatch(params, groups)
        if not difference <= limit:
            raise InputError(
                f"with the same weights, the logprobs of vLLM at {url} differ from the trainer's "
                f"by {difference:.2g}, where vllm.max_mismatch allows {limit:.2g}. Its model may "
                f"have another config.\n{remedy}"
            )
        log.info("vLLM at %s, in %s: logprobs differ by %.2g on average", url, dtype, difference)
        # The comparison above cannot show this drift, since it runs before any update.
        if dtype not in ("float32", self.required.dtype):
            log.warning(
                "the trainer multiplies in %s, so it sees small updates that vLLM rounds away, "
                "and the two will drift apart; give the server's --dtype and model.dtype one value",
                self.required.dtype,
            )
