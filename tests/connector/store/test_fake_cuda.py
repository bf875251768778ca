"""The stand-in for CUDA's streams, which the store's tests and benchmarks rely on."""

import torch

from stagewise_testbed import fake_cuda
from vllm.v1.kv_offload.cpu import gpu_worker


def copy(stream, source, destination, after=None):
    """Queues one copy in the order of vLLM's handler, and returns its end event."""
    fake_cuda.install()
    if after:
        stream.wait_event(after)
    end = fake_cuda.Event(enable_timing=True)
    batch = torch.tensor(
        [[source.data_ptr()], [destination.data_ptr()], [source.nbytes]]
    )
    with gpu_worker.current_platform.stream(stream):
        gpu_worker.ops.swap_blocks_batch(*batch, is_src_access_order_any=False)
        end.record(stream)
    return end


def test_a_long_line_of_copies_runs_in_order():
    cells, end = torch.zeros(5000, dtype=torch.int32), None
    cells[0] = 7
    for source, destination in zip(cells, cells[1:]):
        end = copy(fake_cuda.Stream(), source, destination, after=end)
    assert not end.query() and not cells[1:].any()
    assert end.query() and (cells == 7).all()


def test_an_old_event_does_not_run_what_its_stream_took_on_later():
    source, (first, second, third) = torch.ones(1), torch.zeros(3, 1)
    stream = fake_cuda.Stream()
    old = copy(stream, source, first)
    old.synchronize()
    other = copy(fake_cuda.Stream(), source, second)
    new = copy(stream, source, third, after=other)
    old.synchronize()
    assert (first, second, third) == (1, 0, 0)
    new.synchronize()
    assert (second, third) == (1, 1)
