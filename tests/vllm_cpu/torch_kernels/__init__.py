"""A vLLM platform for tests. The server, scheduler, logprobs and weight loading stay vLLM's."""

import os
import sys
from unittest import mock

SETTINGS = {
    "VLLM_CPU_KVCACHE_SPACE": "1",  # In GiB.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So the worker runs in the engine's process.
    "TORCHDYNAMO_DISABLE": "1",  # Otherwise the first request compiles for half a minute.
}
# vLLM's Qwen3.5 imports these even without a tower, and they need torchvision.
IMAGE_MODULES = (
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
)


def register():
    for name in IMAGE_MODULES:
        sys.modules[f"transformers.models.{name}"] = mock.Mock()
    os.environ.update(SETTINGS | dict(os.environ))
    return "torch_kernels.platform.Platform"
