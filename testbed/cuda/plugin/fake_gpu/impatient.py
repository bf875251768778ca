"""For `--worker-extension-cls`: a push producer that does not wait for its device."""

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import streams

_on_step = streams.PushStreams.on_step
streams.PushStreams.on_step = lambda self, news, _: _on_step(self, news, lambda: True)


class Extension:
    """Importing it is what counts."""
