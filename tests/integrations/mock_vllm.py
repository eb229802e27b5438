"""A local stand-in for a vLLM server, which answers TRL's own client with plain transformers.

Only the NCCL channel between the two is replaced: its tensors are handed over in memory.
"""

import contextlib
import json
import queue
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import torch
from packaging.version import Version
from safetensors.torch import save_file
from trl.generation import vllm_client, vllm_generation
from trl.trainer import distillation_trainer

from tests.reference import load_plain
from tests.routing.choices import as_from_vllm, plain_choices

DENSE_LAYER = 2  # of the tiny Qwen3
VLLM_VERSION = Version("0.32.0")  # the last to which TRL's client sends the weights, and not an engine of vLLM's


class Server(ThreadingHTTPServer):
    def __init__(self, folder, scratch, returns_experts):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.scratch, self.returns_experts = folder, scratch, returns_experts
        self.channel, self.updates, self.model = queue.Queue(), [], None

    def answer(self, path, body):
        if path == "/update_weights":
            return self._update(body["update_info"])
        if path == "/v1/completions":
            return {"choices": [self._complete(prompt, body) for prompt in body["prompt"] for _ in range(body["n"])]}
        model_config = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
        config = {
            "model_config": model_config,
            "lora_config": {"max_lora_rank": 16, "max_loras": 2},  # as under --enable-lora
            "parallel_config": {"data_parallel_size": 1},
        }
        return {"data": [{"id": "tiny"}], "vllm_config": config}

    def _update(self, info):
        tensors = dict(self.channel.get(timeout=60) for _ in info["names"])
        assert [(key, list(each.shape)) for key, each in tensors.items()] == [
            *zip(info["names"], info["shapes"], strict=True)
        ]
        self.updates.append(tensors)
        (folder := self.scratch / f"served-{len(self.updates)}").mkdir()
        shutil.copy(f"{self.folder}/config.json", folder)
        save_file(tensors, folder / "model.safetensors")
        self.model = load_plain(folder)
        return {}

    @torch.no_grad()
    def _complete(self, prompt, body):
        ids, logprobs = list(prompt), []
        for _ in range(body["max_tokens"]):
            scores = (self.model(input_ids=torch.tensor([ids])).logits[0, -1] / body["temperature"]).log_softmax(0)
            ids.append(int(scores.exp().multinomial(1)))
            logprobs.append(float(scores[ids[-1]]))
        tokens = [f"token_id:{token}" for token in ids[len(prompt) :]]
        return {
            "prompt_token_ids": prompt,
            "token_ids": ids[len(prompt) :],
            "logprobs": {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": [None] * len(tokens)},
            "routed_experts": as_from_vllm(plain_choices(self.model, ids), DENSE_LAYER)
            if self.returns_experts
            else None,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = json.dumps(self.server.answer(self.path, json.loads(body or "{}"))).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder, scratch, returns_experts=True):
    """Each rank may enter it. TRL's client runs on rank 0 alone."""

    def send(iterator, trainer_args):
        for key, tensor in iterator:
            assert type(tensor) is torch.Tensor
            server.channel.put((key, tensor.clone()))

    def is_vllm_available(min_version="0"):
        return Version(min_version) <= VLLM_VERSION

    with (
        Server(folder, scratch, returns_experts) as server,
        mock.patch.object(vllm_generation, "is_vllm_available", is_vllm_available),
        mock.patch.object(vllm_client, "is_vllm_available", is_vllm_available),
        mock.patch.object(distillation_trainer, "is_vllm_available", is_vllm_available),
        mock.patch.object(vllm_client.VLLMClient, "init_communicator", lambda self, device: None),
        mock.patch.object(vllm_client, "NCCLTrainerSendWeightsArgs", dict, create=True),
        mock.patch.object(
            vllm_client, "NCCLWeightTransferEngine", SimpleNamespace(trainer_send_weights=send), create=True
        ),
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
