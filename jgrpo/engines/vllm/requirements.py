"""What a run requires of a vLLM server: the command that starts one, and the start-up check."""

import dataclasses
import re
import shlex
import urllib.parse
from pathlib import Path

from jgrpo.engines.vllm.server import Server, ServerError, reading
from jgrpo.models.architecture import Architecture
from jgrpo.models.hf.hub import lasting_name
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError, log

_TEXT = "So 12345 + 67 = 12,412.\n\n  def f(x): return x  # Größe, 数字"
_NO_KEY = "it wants another API key than VLLM_API_KEY holds"
_NO_ROUTE = "it lacks routes that need vLLM 0.35 or newer, and VLLM_SERVER_DEV_MODE=1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Requirements:
    model: str
    architecture: Architecture
    tokenizer: Tokenizer
    context: int  # The longest prompt plus the longest response, in tokens.
    distribution: Distribution  # The distribution whose logprobs are trained on.
    dtype: str  # The trainer's dtype. A server may use another.
    revision: str = ""
    trust_remote_code: bool = False
    takes_options: bool = False  # Whether requests may ask for other distributions.
    records_experts: bool = False

    @property
    def arguments(self) -> list[str]:
        """The arguments of a `vllm` command that starts a suitable server."""
        return [
            *("serve", lasting_name(self.model)),
            *("--dtype", self.dtype, "--max-model-len", str(self.context)),
            *("--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"),
            *["--revision", self.revision] * bool(self.revision),
            *["--trust-remote-code"] * self.trust_remote_code,
            *["--language-model-only"] * self.architecture.has_vision_tower,
            *["--enable-return-routed-experts"] * self.records_experts,
        ]

    def remedy(self, server: Server) -> str:
        if server.log:
            return f"Its command and its whole log are in {server.log}"
        address = urllib.parse.urlsplit(server.url)
        place = ["--host", str(address.hostname), "--port", str(address.port or 8000)]
        command = shlex.join(["vllm", *self.arguments, *place])
        is_local = str(address.hostname).startswith(("localhost", "127.", "::1"))
        caution = "; keep it off any public network" * (not is_local)
        return (
            f"This starts a server that suits the run{caution}:\n  VLLM_SERVER_DEV_MODE=1 {command}"
        )

    async def check(self, server: Server, mark: Path) -> str:
        """Returns the server's dtype, or raises if weights cannot safely be sent to it."""
        try:
            with reading("the start-up check"):
                return await self._check(server, mark)
        except ServerError as error:
            if cause := {401: _NO_KEY, 403: _NO_KEY, 404: _NO_ROUTE}.get(error.status):
                raise InputError(f"{cause} ({error})") from error
            raise

    async def _check(self, server: Server, mark: Path) -> str:
        served = (await server.call("/v1/models"))["data"][0]
        await server.label()
        settings = (await server.call("/server_info?config_format=json"))["vllm_config"]
        model, parallel = settings["model_config"], settings["parallel_config"]
        faults = []
        if sizes := await self._size_mismatches(server, parallel["tensor_parallel_size"]):
            faults.append(f"its model, {served['root']}, is not {self.model}: {', '.join(sizes)}")
        if await self._has_another_tokenizer(server):
            faults.append(f"its tokenizer is not that of {self.model}")
        if served["max_model_len"] < self.context:
            faults.append(
                f"its --max-model-len is {served['max_model_len']}, and the longest prompt and "
                f"response need {self.context}"
            )
        is_raw = self.distribution == Distribution() and not self.takes_options
        modes = ["processed_logprobs", *["raw_logprobs"] * is_raw]
        if model["logprobs_mode"] not in modes:
            faults.append(
                f"its --logprobs-mode is {model['logprobs_mode']}, which are not those of the "
                "distribution that is sampled"
            )
        if self.architecture.experts and model.get("quantization"):
            faults.append(f"its experts are in {model['quantization']}, and the trainer's are not")
        outputs = settings.get("aux_output_config", {})
        if self.records_experts and not outputs.get("enable_return_routed_experts"):
            faults.append("it lacks --enable-return-routed-experts, for rollout.replay_experts")
        # `_cannot_see` makes a call fail, which puts a server with several workers out of sync.
        is_single = all(parallel[f"{x}_parallel_size"] == 1 for x in ("tensor", "pipeline", "data"))
        if not is_single:
            log.info("vLLM at %s must see %s; its first load will tell", server.url, mark.parent)
        elif await _cannot_see(server, mark):
            faults.append(
                f"it cannot see {mark.parent.parent}; set vllm.sync_dir to a folder that it can "
                "read at the same path"
            )
        if faults:
            raise InputError("; ".join(faults))
        return model["dtype"].removeprefix("torch.")

    async def _has_another_tokenizer(self, server: Server) -> bool:
        text = _TEXT + self.tokenizer.decode(self.tokenizer.eos_ids, special_tokens=True)
        reply = await server.call("/tokenize", {"prompt": text, "add_special_tokens": False})
        return [reply["tokens"]] != self.tokenizer.encode([text], add_special_tokens=False)

    async def _size_mismatches(self, server: Server, workers: int) -> list[str]:
        """Compares our architecture with the first worker's module listing, which is per shard."""
        text = (await server.on_workers("get_model_inspection"))["results"][0]
        text = text.rpartition("(language_model)")[2]  # Any vision tower is listed first.
        arch = self.architecture
        patterns = {
            "vocabulary": (r"org_vocab_size=(\d+)", arch.vocab_size),
            "hidden size": (r"embedding_dim=(\d+)", arch.hidden_size),
            "head size": (r"head_size=(\d+)", arch.head_size),
            "number of heads": (r"num_heads=(\d+)", arch.heads // workers),
            "number of key heads": (r"num_kv_heads=(\d+)", max(1, arch.key_heads // workers)),
            "MLP size": (r"\(down_proj\).*in_features=(\d+)", arch.mlp_size // workers),
            "QKV bias": (r"\(q(?:kv)?_proj\).*bias=(\w+)", arch.qkv_bias),
            "output bias": (r"\(o_proj\).*bias=(\w+)", arch.output_bias),
            "MLP bias": (r"\(down_proj\).*bias=(\w+)", arch.mlp_bias),
            "last layer": (r"[( -](\d+)\): ", arch.layers - 1),
        }
        if experts := arch.experts:
            router = rf"\({experts.router}\).*output_features=(\d+)"
            patterns["number of experts"] = router, experts.total
        if net := arch.delta_net:
            channels, values = net.channels // workers, net.values // workers
            patterns |= {
                "convolution's width": (r"\(conv1d\).*in_features=(\d+)", net.width),
                "convolution's size": (r"\(conv1d\).*output_features=(\d+)", channels),
                "linear values' size": (r"\(out_proj\).*in_features=(\d+)", values),
            }
        if not arch.mean_mlp_size:  # Every layer has experts.
            del patterns["MLP size"], patterns["MLP bias"]
        found = {name: re.search(pattern, text) for name, (pattern, _) in patterns.items()}
        # Equal layers are listed together, so the last one may be anywhere.
        layers = re.finditer(patterns["last layer"][0], text)
        found["last layer"] = max(layers, key=lambda match: int(match[1]), default=None)
        if unknown := [name for name, match in found.items() if not match]:
            log.warning("vLLM at %s does not tell its model's %s", server.url, ", ".join(unknown))
        faults = [
            f"its {name} is {match[1]}, not {patterns[name][1]}"
            for name, match in found.items()
            if match and match[1] != str(patterns[name][1])
        ]
        modules = {"q_norm": arch.qk_norm, "linear_attn": bool(arch.delta_net)}
        return faults + [
            f"only one has a {name}"
            for name, ours in modules.items()
            if (f"({name})" in text) != ours
        ]


async def _cannot_see(server: Server, mark: Path) -> bool:
    """Returns whether the server cannot see the file `mark`.

    A reload from a missing folder would kill the engine, and no route only looks for a file. So the
    server is asked to save into `mark`, as if that were a folder. That writes nothing and always
    fails, with an error that tells whether the file is there.
    """
    try:
        await server.on_workers("save_sharded_state", path=str(mark), max_size=0)
    except ServerError as error:
        if not error.is_from_a_worker:
            raise
        return "No such file" in str(error) or "Permission denied" in str(error)
    return False
