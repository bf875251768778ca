"""`stagewise verify` sees a wrong page of a sparse indexer.

vLLM's sparse attention runs only on a GPU. So here a small server stands in for both
engines, around DeepSeek V3.2 as transformers runs it, with that model's indexer.
"""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers

from testbed.engines.servers import free_port
from tests.engines.verifying import run_verify

pytestmark = pytest.mark.slow
CHOICE, PAGE = 2048, 64
METRICS = f"""\
vllm:cache_config_info{{block_size="{PAGE}"}} 1
vllm:kv_span_tokens{{span="indexer"}} {CHOICE}
"""
ONES = "num_attention_heads", "num_key_value_heads", "num_hidden_layers"
SIZES = "hidden_size", "intermediate_size", "kv_lora_rank", "q_lora_rank"


class Pair:
    def __init__(self, is_faulty):
        torch.manual_seed(0)
        config = transformers.DeepseekV32Config(
            **dict.fromkeys(ONES, 1) | dict.fromkeys(SIZES, 64),
            vocab_size=1024,
            index_n_heads=2,
            index_topk=CHOICE,
            initializer_range=0.2,
        )
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.is_faulty, self.lock = is_faulty, threading.Lock()

    @torch.inference_mode()
    def complete(self, body):
        *start, token = body["prompt"]
        params, cache = body["kv_transfer_params"] or {}, None
        if params.get("do_remote_decode"):
            return {"kv_transfer_params": {"remote_input_proof": "x"}}
        if start:
            cache = self.model(torch.tensor([start])).past_key_values
        if params and self.is_faulty and len(start) >= 2 * PAGE:
            keys = cache.layers[0].indexer_keys
            keys[:, PAGE : 2 * PAGE] = keys[:, :PAGE]
        tokens, steps = [], []
        for _ in range(body["max_tokens"]):
            out = self.model(torch.tensor([[token]]), past_key_values=cache)
            odds, ids = out.logits[0, -1].log_softmax(-1).topk(body["logprobs"])
            cache, token = out.past_key_values, ids[0].item()
            tokens.append(f"token_id:{token}")
            steps.append(
                {f"token_id:{i}": p for i, p in zip(ids.tolist(), odds.tolist())}
            )
        return {"choices": [{"logprobs": {"tokens": tokens, "top_logprobs": steps}}]}


@contextlib.contextmanager
def serving(pair, max_length):
    class Handler(BaseHTTPRequestHandler):
        def reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            models = {"data": [{"id": "model", "max_model_len": max_length}]}
            self.reply(METRICS if self.path == "/metrics" else json.dumps(models))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/v1/completions":
                return self.send_error(404)
            with pair.lock:
                self.reply(json.dumps(pair.complete(body)))

    with ThreadingHTTPServer(("127.0.0.1", free_port()), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("is_faulty", "max_length", "result"),
    [(False, 8192, "pass"), (True, 8192, "fail"), (True, CHOICE, "pass")],
    ids=["healthy", "wrong page", "which no shorter prompt shows"],
)
def test_an_indexer(stagewise, is_faulty, max_length, result):
    with serving(Pair(is_faulty), max_length) as url:
        said = run_verify(stagewise, "--prefill", url, "--decode", url, "--timeout=300")
    assert said.results.split()[0] == result, said.report
    assert (f"{2 * CHOICE} tokens" in said.report) == (max_length > CHOICE)
