"""`python -m experiments.agreement MODEL`: its logprobs against those of transformers, in float32.

It needs torch, and memory for two copies of the weights.
"""

import sys

import numpy as np
import torch
import transformers

from jgrpo.batching.packing import Group, Sample, pack
from jgrpo.data import load_problems
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.protocol import Request, Response
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.gradient import PolicyModel, score
from jgrpo.models.architecture import read_architecture
from jgrpo.models.decoder import Decoder
from jgrpo.models.hf.hub import model_folder
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import load_params, param_shapes
from jgrpo.ops.sampling import Distribution
from jgrpo.system import runtime

QUESTIONS = ["Ana has 17 pens and gives 9 away. How many are left?", "Tell me a story."]


def main(name: str) -> None:
    folder = model_folder(name, weights=True)
    model, tokenizer = Decoder(read_architecture(folder)), Tokenizer(folder)
    params = load_params(folder, param_shapes(model))
    prompts = [row.tokens for row in load_problems([{"prompt": q} for q in QUESTIONS], folder)]
    engine = NativeEngine(model, tokenizer)
    engine.set_weights(params, 0)
    sizes = {"group_size": 4, "slots": 8, "max_prompts": 2, "max_prompt_tokens": 64}
    sampling = Sampling(
        distribution=Distribution(), max_new_tokens=64, eos_ids=tokenizer.eos_ids, **sizes
    )
    sampler, results = engine.sampler(sampling, 0), []
    for number, prompt in enumerate(prompts):
        sampler.submit(Request(number, prompt, [Response()] * sampling.group_size))
    while len(results) < len(prompts):
        results += sampler.step()

    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    groups, sampled, packed = [], [], []
    for number, responses, _ in results:
        groups.append(group := Group(prompts[number], []))
        for response in responses:
            with torch.no_grad():
                logits = theirs(torch.tensor([[*group.prompt, *response.tokens]])).logits[0]
            logprobs = logits[len(group.prompt) - 1 : -1].log_softmax(-1)
            expected = logprobs[range(len(logprobs)), response.tokens].numpy()
            sampled += list(expected - response.logprobs)
            group.samples.append(Sample(response.tokens, expected, 0.0))
    for packs in pack(groups, length=320, rows=1):
        ours = score(PolicyModel(model, Distribution()), params, packs).logprobs
        packed += list(np.asarray(ours - packs.sampler_logprobs)[packs.sequences >= 0])
    for role, gaps in {"sampler": np.abs(sampled), "trainer": np.abs(packed)}.items():
        print(f"{role}: {len(gaps)} tokens, mean {gaps.mean():.1e}, largest {gaps.max():.1e}")


if __name__ == "__main__":
    runtime.configure_process()
    main(sys.argv[1])
