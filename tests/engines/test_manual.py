"""The manual's `vllm serve` commands start engines that its `verify` commands accept.

Only the model, the addresses and the testbed's arguments for a CPU are filled in.
"""

import pytest

from testbed.engines.hosts import Host
from testbed.engines.proxy import running_router
from testbed.judges import pairs
from testbed.setup.cache import CHECKOUT
from testbed.store import objects as store
from tests.docs import pages
from tests.engines.verifying import run_verify

pytestmark = pytest.mark.slow


def shown(page, prefix):
    return pages.starting(prefix, pages=[CHECKOUT / page])


def filled(text, blanks):
    for blank, value in blanks.items():
        text = text.replace(blank, str(value))
    return text


def serve(launch, command, blanks, kind="llama", host=None):
    env = {name: filled(value, blanks) for name, value in command.env.items()}
    assert command.words[:3] == ["vllm", "serve", "MODEL"]
    return launch("1x1", kind, role=None, args=command.words[3:], env=env, host=host)


def assert_verifies(stagewise, option, blanks):
    for command in pages.starting(f"stagewise verify {option}"):
        said = run_verify(stagewise, *(filled(w, blanks) for w in command.words[2:]))
        assert said.status == 0, said.report


def test_a_pair_behind_the_router(launch, stagewise, tmp_path):
    with Host("prefill") as one, Host("decode") as other:
        for host in one, other:
            # Only the page may say who needs this.
            del host.env["VLLM_NIXL_SIDE_CHANNEL_HOST"]
        prefill, decode = (
            serve(launch, command, {"PREFILL_ADDRESS": one.ip}, host=host)
            for command, host in zip(
                shown("docs/serving.md", "vllm serve"), (one, other), strict=True
            )
        )
        pairs.assert_pair_works(prefill.wait(), decode.wait())

        blanks = dict.fromkeys(["http://ROUTER:9000", "URL"], "http://127.0.0.1:9000")
        for name, engine in ("PREFILL", prefill), ("DECODE", decode):
            urls = f"http://{name}:8000", f"http://{name}_ADDRESS:8000"
            blanks |= dict.fromkeys(urls, engine.url)
        assert_verifies(stagewise, "--prefill", blanks)

        (command,) = shown("docs/serving.md", "vllm-router")
        args = [filled(word, blanks) for word in command.words[1:]]
        with running_router(args, blanks["URL"], tmp_path):
            assert_verifies(stagewise, "--router", blanks)


def test_two_engines_with_the_store(launch, stagewise, tmp_path):
    (command,) = shown("docs/store.md", "vllm serve")
    command.env.update(store.variables())  # Turns on the stand-in for CUDA's copies.
    one, other = (serve(launch, command, {"/mnt/kv": tmp_path / "kv"}) for _ in "12")
    blanks = {"http://ONE:8000": one.wait().url, "http://OTHER:8000": other.wait().url}
    assert_verifies(stagewise, "--store", blanks)


def test_stage_aware_groups(launch):
    (command,) = shown("docs/grouping.md", "vllm serve")
    engine = serve(launch, command, {}, "gemma3").wait()
    pairs.assert_answers(engine.complete, engine.model.cases)
