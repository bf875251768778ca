"""`make demo`: prefill and decode with two pipeline stages each, beside one engine."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from stagewise import cli
from testbed.setup import provision
from testbed.setup.cache import progress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In one sentence, why is the sky blue?"
ANSWER_TOKENS = 40
LOGPROB_TOLERANCE = 2e-3

# By name, because a mirror of the hub may serve files but not list them.
_DOWNLOAD = """
import os, sys, huggingface_hub
for name in (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
):
    file = huggingface_hub.hf_hub_download(sys.argv[1], name)
print(os.path.dirname(file))
"""


def download_model():
    """The model's folder as a list of one, or an empty list when offline."""
    python = provision.environment() / "bin" / "python"
    progress(f"Downloading {MODEL} (270 MB) ...")
    with contextlib.suppress(subprocess.SubprocessError):
        output = subprocess.check_output(
            [python, "-c", _DOWNLOAD, MODEL], stderr=subprocess.DEVNULL, timeout=900
        )
        return [output.decode().splitlines()[-1]]
    progress("It is out of reach; using a small model with random weights.")
    return []


def _load(folder):
    """The model, a prompt, and a function that shows tokens."""
    from testbed import models

    if folder is None:
        return models.generated("llama"), models.random_prompt(100, seed=0), str
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)

    def show(tokens):
        return tokenizer.decode(tokens).partition(tokenizer.eos_token)[0]

    return models.Model(folder, []), prompt["input_ids"], show


def main(folder=None):
    from testbed.engines.servers import Engine, StartError, wait_until
    from testbed.judges import pairs
    from testbed.setup import trees

    model, prompt, show = _load(folder)
    logs = Path(tempfile.mkdtemp(prefix="stagewise-demo-"))
    progress(f"Starting three engines (about a minute); their logs are in {logs}")
    args = ["--no-skip-tokenizer-init"] * bool(folder)
    with (
        Engine(model, "1x2", logs, role="kv_producer", args=args) as producer,
        Engine(model, "1x2", logs, role="kv_consumer", args=args) as consumer,
        Engine(model, "1x1", logs, role=None) as single,
    ):
        try:
            for engine in (producer, consumer, single):
                engine.wait()
        except StartError as error:
            return str(error)
        split = pairs.disaggregate(producer, consumer, prompt, max_tokens=ANSWER_TOKENS)
        alone = single.complete(prompt, max_tokens=ANSWER_TOKENS)
        wait_until(lambda: consumer.tokens_received, "KV to be transferred")
        received = consumer.tokens_received
        pairs.assert_released(producer)
        verify = ["verify", "--prefill", producer.url, "--decode", consumer.url]
        print("$ stagewise", *verify)
        proved = cli.main(verify) == 0
        print()

    (split,), (alone,) = split["choices"], alone["choices"]
    logprobs = zip(*(choice["logprobs"]["token_logprobs"] for choice in (split, alone)))
    drift = max(abs(a - b) for a, b in logprobs)
    same = split["token_ids"] == alone["token_ids"] and drift < LOGPROB_TOLERANCE
    for label, value in [
        ("Patch set", trees.series().digest),
        ("Model", MODEL if folder else "random weights"),
        ("Prompt", QUESTION if folder else f"{len(prompt)} random tokens"),
        ("PP2 prefill, PP2 decode", show(split["token_ids"])),
        ("Single engine", show(alone["token_ids"])),
        ("KV transferred over NIXL", f"{received} of {len(prompt)} prompt tokens"),
        (
            "Comparison",
            f"{'same' if same else 'DIFFERENT'}, logprobs within {drift:.0e}",
        ),
    ]:
        print(f"{label + ':':<26}{value}")
    return 0 if same and proved else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
