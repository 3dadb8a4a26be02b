"""A server with vLLM's routes and no model, into which a test can inject faults.

Its tokens are random digits, and their logprobs mean nothing. Run as a script, it stands in for
`vllm serve`.
"""

import argparse
import base64
import collections
import contextlib
import http.server
import io
import json
import os
import random
import socket
import threading
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

INSPECTION = """
(embed_tokens): VocabParallelEmbedding(embedding_dim={hidden_size}, org_vocab_size={vocab_size})
(0-1): 2 x LlamaDecoderLayer()(
  (o_proj): RowParallelLinear(bias=False)
  (qkv_proj): QKVParallelLinear(bias=False)
  (attn): Attention(head_size=8, num_heads=4, num_kv_heads=2)
  (down_proj): RowParallelLinear(in_features={intermediate_size}, bias=False)
"""


def npy(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


class Reply(Exception):
    def __init__(self, status, content=b'{"error": {"message": "out of luck"}}'):
        self.status, self.content = status, content


class Mock:
    """A mock vLLM server on loopback.

    `hook(route, body)` runs before each call is answered. It may wait, or raise a `Reply`.
    """

    def __init__(self, model, port=0):
        self.model, self.port, self.hook = Path(model), port, lambda *_: None
        self.token_seconds, self.token_limit, self.script = 0, 10**6, None
        # `served` has the (label, body) of each completion, and `loaded` the tensors of each load.
        self.served, self.loaded = [], []
        self.dtype = "float32"
        self.routes = None  # If set, it maps a number of inputs to their `routed_experts`.
        self.counts = collections.Counter()
        self.start()

    def start(self):
        self.label, self.pauses, self.is_paused, self.open = "default", 0, False, set()
        self.server = _Server(("127.0.0.1", self.port), _Handler)
        self.server.mock, self.port = self, self.server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def kill(self):
        self.server.shutdown()
        self.server.server_close()
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def answer(self, route, body):
        self.counts[route] += 1
        self.hook(route, body)
        match route:
            case "/v1/completions":
                return self.complete(body)
            case "/v1/models":
                return {"data": [{"root": str(self.model), "max_model_len": 256}]}
            case "/server_info":
                model = {"dtype": f"torch.{self.dtype}", "logprobs_mode": "processed_logprobs"}
                parallel = {f"{x}_parallel_size": 1 for x in ("tensor", "pipeline", "data")}
                outputs = {"enable_return_routed_experts": bool(self.routes)}
                configs = {"model_config": model, "parallel_config": parallel}
                return {"vllm_config": configs | {"aux_output_config": outputs}}
            case "/tokenize":
                tokenizer = tokenizers.Tokenizer.from_file(str(self.model / "tokenizer.json"))
                return {"tokens": tokenizer.encode(body["prompt"], add_special_tokens=False).ids}
            case "/weight_info":
                return {"weight_version": self.label}
            case "/collective_rpc":
                return {"results": [getattr(self, body["method"])(**body["kwargs"])]}
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/pause":
                self.pauses, self.is_paused = self.pauses + 1, True
            case "/resume":
                self.is_paused = False
            case _:
                raise Reply(404)
        return {}

    def get_model_inspection(self):
        return INSPECTION.format(**json.loads((self.model / "config.json").read_text()))

    def save_sharded_state(self, path, max_size):
        cause = "Not a directory" if Path(path).exists() else "No such file or directory"
        raise Reply(500, f"Call to collective_rpc method failed: {cause}".encode())

    def reload_weights(self, weights_path):
        assert self.is_paused
        files = map(safetensors.numpy.load_file, Path(weights_path).iterdir())
        self.loaded.append(dict(collections.ChainMap(*files)))

    def complete(self, body):
        if self.is_paused:
            raise Reply(503)
        label, pauses, count = self.label, self.pauses, 0
        self.served.append((label, body))
        limit = min(body["max_tokens"], self.token_limit)
        while count < limit and pauses == self.pauses:
            time.sleep(self.token_seconds)
            count += 1

        def choice(index):
            rng = random.Random(body["seed"] + index)
            draw = (lambda: self.script.pop(0)) if self.script else lambda: rng.randrange(10, 14)
            return {
                "index": index,
                "token_ids": [draw() for _ in range(count)],
                "logprobs": {"token_logprobs": [-3.0] * count},
                "finish_reason": "length" if count == limit else "abort",
                "weight_versions": [{"version": label, "start": 0, "end": count}],
                "routed_experts": self.routes and npy(self.routes(len(body["prompt"]) + count - 1)),
            }

        return {"choices": [choice(index) for index in range(body["n"])]}


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size, block_on_close = 128, False


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        mock = self.server.mock
        mock.open.add(self.connection)
        mock.authorization = self.headers["Authorization"]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            status, content = (
                200,
                json.dumps(mock.answer(self.path.partition("?")[0], body)).encode(),
            )
        except Reply as reply:
            status, content = reply.status, reply.content
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        mock.open.discard(self.connection)

    do_GET = do_POST

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--port"):
        parser.add_argument(name)
    given, _ = parser.parse_known_args()
    print(f"pid {os.getpid()} on GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')}", flush=True)
    Mock(given.model, int(given.port))
    threading.Event().wait()
