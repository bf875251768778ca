"""Does to a request's legs what a faulty router would. A file names the fault."""

import asyncio
import copy
import functools
import inspect
from pathlib import Path


def _with_other_start(prompt):
    first, *rest = prompt["prompt_token_ids"]
    return {**prompt, "prompt_token_ids": [first ^ 1, *rest]}


@functools.cache
def install(file):
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate

    @functools.wraps(generate)
    async def meddled(*args, **options):
        call = inspect.signature(generate).bind(*args, **options)
        given, fault = call.arguments, Path(file).read_text()
        extra = given["sampling_params"].extra_args or {}
        params = extra.get("kv_transfer_params") or {}
        if fault == "changed" and params.get("do_remote_decode"):
            given["prompt"] = _with_other_start(given["prompt"])
        elif fault == "dropped" and params.get("do_remote_prefill"):
            del extra["kv_transfer_params"]
        elif fault in ("retried", "held") and params.get("do_remote_prefill"):
            if fault == "retried":
                first = {name: given[name] for name in ("prompt", "sampling_params")}
                first = copy.deepcopy(first) | {"request_id": "the first try"}
                async for _ in generate(args[0], **first):
                    pass
            Path(file).write_text("holding")
            while Path(file).read_text():
                await asyncio.sleep(0.05)
        async for output in generate(*call.args, **call.kwargs):
            yield output

    AsyncLLM.generate = meddled
