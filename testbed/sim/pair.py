"""A simulated prefill engine and decode engine, with the test as their proxy."""

import random
import time
import uuid

from testbed.sim import model as toy
from testbed.sim.engine import run_until

NEW_TOKENS = 4
# For a decoder whose later guards are under test. A proof would turn the KV away first.
UNPROVEN = {"extra": {"check_input": False}}


def new_prompt(length, start=()):
    """A prompt that shares only `start` with any other."""
    rest = random.choices(range(1, toy.VOCABULARY), k=length - len(start))
    return [*start, *rest]


def lag(workers, lagging=True):
    for worker in workers:
        worker.lagging = lagging


class Pair:
    """With `ids`, the proxy sets a `transfer_id`, as stock's push needs."""

    def __init__(self, producer, consumer, ids=False):
        self.producer, self.consumer, self.ids = producer, consumer, ids

    def run_until(self, condition, **options):
        run_until(condition, self.producer, self.consumer, **options)

    def finish(self, reply):
        self.run_until(lambda: reply.finish_reason, otherwise="the request hangs")

    def run_for(self, steps):
        remaining = iter(range(steps))
        self.run_until(lambda: next(remaining, None) is None)

    def run_for_seconds(self, seconds):
        end = time.monotonic() + seconds
        self.run_until(lambda: time.monotonic() > end)

    def _id(self, name):
        return {"transfer_id": name} if self.ids else {}

    def prefill(self, prompt, name=None, **fields):
        """The finished prefill leg."""
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        name = name or uuid.uuid4().hex
        reply = self.producer.submit(prompt, params | self._id(name), 1, name, **fields)
        self.run_until(lambda: reply.finish_reason)
        return reply

    def decode(self, prefilled, max_tokens=NEW_TOKENS, **changes):
        """Queue the decode leg, with any changes to its parameters."""
        name = prefilled.id.rpartition("-")[0]
        params = prefilled.params | self._id(name) | changes
        return self.consumer.submit(prefilled.prompt, params, max_tokens, name)

    def decode_early(self, prompt, name, **more):
        """Queue a push's decode leg, as a router does that has had no reply yet."""
        params = {"do_remote_prefill": True, "remote_request_id": name}
        params |= self._id(name) | more
        return self.consumer.submit(prompt, self.producer.address | params, name=name)

    def decode_while_lagging(self, prefilled, late):
        """Start the decode leg, and run until all but the late workers have its KV."""
        lag(late)
        reply = self.decode(prefilled)
        waiting = self.consumer.executor.kv_output_aggregator._recv_remaining_count
        self.run_until(lambda: waiting.get(reply.id) == len(late))
        self.run_for(50)
        return reply

    def assert_right(self, reply, count=NEW_TOKENS):
        self.finish(reply)
        assert reply.finish_reason != "error", "the request failed"
        assert reply.tokens == toy.answer(reply.prompt, count), "wrong tokens"

    def assert_transferred(self, reply, count=NEW_TOKENS):
        """The decode leg gives the right tokens from KV that it did not compute."""
        self.assert_right(reply, count)
        loaded = self.consumer.executor.first_computed[reply.id]
        assert loaded == len(reply.prompt) - 1, "the decoder computed the prompt"

    def assert_computed(self, reply):
        """The decode leg gives the right tokens, and has loaded no KV."""
        self.assert_right(reply)
        assert self.consumer.executor.first_computed[reply.id] == 0

    def assert_failed(self, reply):
        self.finish(reply)
        assert toy.WRONG_TOKEN not in reply.tokens, "wrong tokens"
        assert (reply.finish_reason, reply.tokens) == ("error", []), "no error"

    def assert_drained(self):
        """Both pools are whole again."""
        self.run_until(
            lambda: not self.producer.used_blocks + self.consumer.used_blocks,
            otherwise="blocks are still held",
        )

    def assert_released(self, *prefilled):
        """Both pools are whole again, and each prefill was freed exactly once."""
        self.assert_drained()
        for reply in prefilled:
            assert self.producer.sent[reply.id] == 1, "a prefill was not freed once"
        # A notification too many reaches a worker that has forgotten the request.
        for worker in self.producer.workers:
            nixl = worker.connector.connector_worker
            assert not nixl.get_transfer_results().finished_sending
            assert not nixl.consumer_notification_counts_by_req
            assert not any(nixl.xfer_stats.data["num_notifications_after_expiry"])
        assert not self.producer.stats["num_notifications_after_expiry"]

    def assert_serves(self, prompt):
        """One request end to end."""
        prefilled = self.prefill(prompt)
        self.assert_transferred(self.decode(prefilled))
        self.assert_released(prefilled)

    def assert_serves_from_cache(self, prompt):
        """A request for which the consumer has cached all that the producer offers."""
        longer = new_prompt(len(prompt) + 1, start=prompt)
        # The producer of a model with state leaves out the last token by itself.
        has_state = self.producer.scheduler.kv_cache_config.has_mamba_layers
        prefilled = self.prefill(longer if has_state else prompt)
        prefilled.prompt = longer
        self.assert_transferred(self.decode(prefilled))
        self.assert_released(prefilled)
