"""One frozen peer takes only its share of a pool, and holds up no other's requests."""

import functools
import socket
import uuid

import pytest

from testbed.sim.model import Model
from testbed.sim.pair import Pair, new_prompt
from vllm.v1.core.sched.interface import PauseState

pytestmark = pytest.mark.matrix
modes = pytest.mark.parametrize("mode", ["pull", "push"])
# With this pool, a share is 16 blocks of 32 tokens.
POOL = {"blocks": 33}


@pytest.fixture
def start(start):
    return functools.partial(start, max_model_len=1024)


@pytest.fixture
def frozen(start, start_process):
    """A decoder, and the requests that it was sent just as their producer froze."""

    def frozen(mode, lengths, layout="1x1", **options):
        model = options.pop("model", Model("FFFF"))
        decoder = start(layout, model, mode=mode, **POOL | options)
        sick = Pair(start_process("1x1", model, mode=mode, blocks=128), decoder)
        sick.assert_transferred(sick.decode(sick.prefill(new_prompt(10))))
        prefilled = [sick.prefill(new_prompt(length)) for length in lengths]
        sick.run_for(50)
        sick.producer.freeze()
        decoder.set_timeout(0.5)
        return sick, [sick.decode(each) for each in prefilled]

    return frozen


@pytest.fixture
def stuck(frozen):
    """Such a decoder, once 12 of its 32 blocks are stuck."""

    def stuck(mode, **options):
        sick, (reply,) = frozen(mode, [12 * 32], **options)
        sick.assert_failed(reply)
        sick.run_until(lambda: sick.consumer.quarantined_blocks == 12)
        # A push has two seconds more to end.
        sick.run_for_seconds(2.3 if mode == "push" else 0.1)
        sick.consumer.set_timeout(45)
        return sick

    return stuck


@modes
def test_a_frozen_producer_holds_only_its_share(frozen, start, mode):
    sick, replies = frozen(mode, [5 * 32] * 6)
    decoder = sick.consumer
    sick.run_for(20)
    assert decoder.used_blocks == 15, "it holds more than its share"

    # These are answered while the others still wait.
    healthy = Pair(start("1x1", Model("FFFF"), mode=mode), decoder)
    healthy.assert_right(decoder.submit(new_prompt(400)))
    for reply in replies:
        sick.assert_failed(reply)
    assert all("(peer_stalled)" in reply.error for reply in replies[3:])
    assert decoder.used_blocks == decoder.quarantined_blocks == 15
    decoder.set_timeout(45)
    healthy.assert_transferred(healthy.decode(healthy.prefill(new_prompt(500))))


@pytest.mark.parametrize(("mode", "pattern"), [("pull", "FFFF"), ("push", "SFSF")])
def test_requests_beyond_the_share_are_recomputed(frozen, mode, pattern):
    options = {"policy": "recompute", "model": Model(pattern), "layout": "1x2"}
    options |= {"async_scheduling": True, "max_model_len": 256}
    sick, replies = frozen(mode, [4 * 32] * 6, **options)
    for reply in replies:
        sick.assert_computed(reply)
    assert 0 < sick.consumer.quarantined_blocks <= 16


def test_a_failed_load_without_room_does_not_hold_up_one_that_has_blocks(frozen, start):
    sick, (lost,) = frozen("pull", [12 * 32], policy="recompute")
    healthy = Pair(start("1x1", Model("FFFF")), decoder := sick.consumer)
    prefilled = Pair(healthy.producer, healthy.producer).prefill(new_prompt(12 * 32))
    # The second load is still to end when the first has failed.
    with decoder.handshakes_held():
        decoder.set_timeout(45)
        sick.run_for_seconds(1.7)
        behind = healthy.decode(prefilled)
        healthy.run_for(5)
        decoder.set_timeout(1.5)
        healthy.run_until(lambda: decoder.quarantined_blocks)
        decoder.set_timeout(45)
        healthy.run_for(5)
    healthy.assert_transferred(behind)
    healthy.assert_computed(lost)


@pytest.mark.parametrize("mode", [pytest.param("pull", marks=pytest.mark.slow), "push"])
def test_loads_that_take_turns_share_one_unanswered_handshake(start, mode):
    engines = Pair(start("1x1", mode=mode), start("1x1", mode=mode, **POOL))
    prefilled = [engines.prefill(new_prompt(400)) for _ in range(4)]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        changes = {"remote_port": silent.getsockname()[1], "remote_checksum": None}
        for reply in [engines.decode(each, **changes) for each in prefilled]:
            engines.assert_failed(reply)
    assert engines.consumer.stats["failure:handshake_setup_failed"] == 1


def test_the_share_counts_the_windows_of_long_prompts(frozen):
    options = {"model": Model("SSSS"), "max_num_batched_tokens": 64}
    sick, _ = frozen("pull", [500] * 8, extra={"max_peer_share": 0.25}, **options)
    sick.run_for(20)
    assert 0 < sick.consumer.used_blocks <= 8


@modes
def test_a_burst_from_a_healthy_producer_takes_turns(pair, mode):
    engines = pair("1x2", "2x1", mode=mode, p={"blocks": 128}, d=POOL)
    lengths = [100, 700, 30, 400, 400, 20, 300]
    prefilled = [engines.prefill(new_prompt(length)) for length in lengths]
    replies = [engines.decode(each) for each in prefilled]
    for reply in replies:
        engines.assert_transferred(reply)
    engines.assert_released(*prefilled)
    assert [*engines.consumer.executor.first_computed] == [r.id for r in replies]


def test_a_burst_to_a_healthy_decoder_takes_turns(pair):
    engines = pair("1x2", "2x2", mode="push", p=POOL, d={"blocks": 128})
    prefilled = [engines.prefill(new_prompt(length)) for length in [300, 300, 30, 300]]
    for reply in [engines.decode(each) for each in prefilled]:
        engines.assert_transferred(reply)
    engines.assert_released(*prefilled)


@modes
def test_a_request_that_cannot_fit(stuck, start, mode):
    decoder = stuck(mode).consumer
    healthy = Pair(start("1x1", Model("FFFF"), mode=mode), decoder)
    running = decoder.submit(new_prompt(10), max_tokens=300)
    large = [
        healthy.decode(healthy.prefill(new_prompt(21 * 32))),
        decoder.submit(new_prompt(21 * 32)),
    ]
    small = decoder.submit(new_prompt(10))
    for reply in large:
        healthy.assert_failed(reply)
        assert "(no_room)" in reply.error
    healthy.assert_right(small)
    assert not running.finish_reason, "they waited for the pool to drain"
    assert decoder.stats["failure:no_room"] == 2
    healthy.run_until(lambda: not healthy.producer.used_blocks)


def test_a_request_that_outgrows_the_rest_of_the_pool(stuck):
    sick = stuck("pull")
    reply = sick.consumer.submit(new_prompt(19 * 32), max_tokens=100)
    sick.finish(reply)
    assert reply.tokens and "(no_room)" in reply.error


def test_a_request_that_lacks_only_the_schedulers_reserve(stuck, start):
    """A load is admitted only with room for its first drafts."""
    decoder = stuck("pull", async_scheduling=True, drafts=2).consumer
    healthy = Pair(start("1x1", Model("FFFF")), decoder)
    reply = healthy.decode(healthy.prefill(new_prompt(20 * 32)))
    healthy.assert_failed(reply)
    assert "(no_room)" in reply.error


@modes
def test_a_pause_ends_and_clearing_the_cache_is_refused(stuck, mode):
    sick = stuck(mode)
    decoder, core = sick.consumer, sick.consumer.core
    decoder.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    sick.run_until(lambda: not decoder.is_busy(), otherwise="the pause never ends")
    with pytest.raises(RuntimeError, match=r"12 KV cache blocks .* with \S+:\d+ are"):
        core._reset_caches()

    core.resume_scheduler()
    sick.producer.thaw()
    sick.run_until(lambda: not decoder.used_blocks)
    assert decoder.scheduler.reset_prefix_cache()


@pytest.fixture
def frozen_decoder(start, start_process):
    """A push producer whose decoder registered three requests, and then froze."""
    extra = {"kv_lease_duration": 3}
    producer = start("1x2", mode="push", role="kv_producer", extra=extra, **POOL)
    sick = Pair(producer, start_process("1x1", mode="push"))
    sick.assert_right(sick.decode(sick.prefill(new_prompt(10))))
    legs = [(new_prompt(300), uuid.uuid4().hex) for _ in range(3)]
    replies = []
    for prompt, name in legs:
        params = {"do_remote_prefill": True, "remote_request_id": name}
        replies.append(sick.consumer.submit(prompt, producer.address | params, 4, name))
    sick.run_for_seconds(0.5)
    sick.consumer.freeze()
    producer.set_timeout(1)
    for prompt, name in legs:
        sick.prefill(prompt, name)
    return sick, replies


def test_a_frozen_decoder_holds_only_its_share(frozen_decoder, start):
    sick, replies = frozen_decoder
    producer = sick.producer
    sick.run_until(
        lambda: producer.used_blocks == producer.quarantined_blocks == 10,
        seconds=8,
        otherwise="it holds more than its share",
    )
    assert not producer.scheduler.requests and producer.stats["failure:timeout"]

    producer.set_timeout(45)
    healthy = Pair(producer, start("1x1", mode="push"))
    too_large = healthy.prefill(new_prompt(23 * 32))
    assert "(no_room)" in too_large.error
    # It overwrites every block but those, and the first write then resumes.
    healthy.assert_transferred(healthy.decode(healthy.prefill(new_prompt(22 * 32 - 1))))
    sick.consumer.thaw()
    for reply in replies:
        sick.finish(reply)
        (sick.assert_right if reply.tokens else sick.assert_failed)(reply)
    sick.run_until(lambda: not producer.used_blocks + producer.quarantined_blocks)
    sick.run_for(50)
    assert set(producer.sent.values()) == {1}


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_peer_share", each) for each in (0, 1.5, "half", True)]
    + [("kv_transfer_min_rate", each) for each in (0, "1G")],
)
def test_a_bad_setting_is_refused(start, name, value):
    with pytest.raises(ValueError, match=f"{name} in kv_connector_extra_config must"):
        start("1x1", extra={name: value})


@modes
def test_a_large_transfer_is_given_more_time(frozen, mode):
    """A block has 16 KiB, so these need three seconds at that rate."""
    sick, (reply,) = frozen(mode, [320], extra={"kv_transfer_min_rate": 0.055})
    sick.run_for_seconds(1.5)
    sick.producer.thaw()
    sick.assert_transferred(reply)
