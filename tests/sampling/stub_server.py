"""A stand-in for a vLLM server, to stage the faults that a real one cannot be asked for."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

NAME = "tests/tiny"  # as under HF_HUB_OFFLINE: it answers to a hub name, and its settings give only the folder


class Stub(ThreadingHTTPServer):
    """`fault(route, body)` may return a status, to answer with that, or a function that alters the answer."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder, self.models, self.roots = folder, {NAME: AutoModelForCausalLM.from_pretrained(folder)}, {}
        # from_pretrained patches its class for a while, and two threads in it leave tied weights off for good.
        self._base = copy.deepcopy(self.models[NAME])
        self.fault, self.alter_adapter = lambda route, body: None, lambda model: None
        self.seen, self.lock, self.label = [], threading.Lock(), "default"
        self.info = {
            "vllm_config": {
                "model_config": {
                    "model": folder,
                    "served_model_name": folder,
                    "dtype": "torch.float32",
                    "quantization": None,
                    "max_model_len": 4096,
                    "logprobs_mode": "processed_logprobs",
                    "generation_config": "vllm",
                    "enable_sleep_mode": True,
                },
                "lora_config": {"max_lora_rank": 16},
                "parallel_config": {
                    "data_parallel_size": 1,
                    "data_parallel_external_lb": False,
                    "data_parallel_hybrid_lb": False,
                },
            },
            "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True, "VLLM_MAX_STOP_STRINGS": 4},
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        """A client that has hung up is what several tests are after."""

    @torch.no_grad()
    def answer(self, route, body):
        if route == "/server_info":
            return self.info
        if route == "/weight_info":
            return {"weight_version": self.label}
        if route == "/update_weight_version":
            self.label = body["new_version"]
        if route == "/sleep" and body["query"] == "level=2":
            for weight in self.models[NAME].parameters():
                weight.zero_()
        if route == "/collective_rpc":
            path = Path(body["kwargs"]["weights_path"])
            self.models[NAME].load_state_dict(load_file(path / "model.safetensors"), strict=False)
        if route == "/v1/models":
            return {"data": [{"id": name, "root": self.roots.get(name, name)} for name in self.models]}
        if route == "/v1/load_lora_adapter":
            model = PeftModel.from_pretrained(copy.deepcopy(self._base), body["lora_path"])
            self.alter_adapter(model)
            self.models[body["lora_name"]], self.roots[body["lora_name"]] = model, body["lora_path"]
        if route == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        return {"choices": [self._choice(body)]} if route == "/v1/completions" else {}

    def _choice(self, body):
        model, prompt, tokens, logprobs = self.models[body["model"]], body["prompt"], [], []
        if "prompt_logprobs" in body:
            scores = model(input_ids=torch.tensor([prompt])).logits[0].log_softmax(-1)
            rows = [{token: {"logprob": scores[place, token].item()}} for place, token in enumerate(prompt[1:])]
            return {"prompt_logprobs": [None, *rows]}
        generator = torch.Generator().manual_seed(body["seed"])
        while len(tokens) < body["max_tokens"] and not set(tokens[-1:]) & set(body["stop_token_ids"]):
            logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, -1]
            scores = (logits / (body["temperature"] or 1)).log_softmax(-1)
            drawn = scores.exp().multinomial(1, generator=generator) if body["temperature"] else scores.argmax()
            tokens.append(drawn.item())
            logprobs.append(scores[tokens[-1]].item())
        reason = "stop" if tokens[-1] in body["stop_token_ids"] else "length"
        labelled = {"finish_reason": reason, "weight_versions": [{"version": self.label}]}
        return {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}, **labelled}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stub, route = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        body |= {"query": self.path.partition("?")[2], "engine": self.headers.get("X-data-parallel-rank")}
        stub.seen.append((route, body, self.headers.get("Authorization")))
        fault = stub.fault(route, body)
        with stub.lock:
            answer = {"error": "staged"} if isinstance(fault, int) else stub.answer(route, body)
        if callable(fault):
            fault(answer)
        self.send_response(fault if isinstance(fault, int) else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
