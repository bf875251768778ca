"""The stand-in for CUDA's streams, which the store's tests and benchmarks rely on."""

import torch

from stagewise_testbed import fake_cuda


def copy(stream, source, destination, after=None):
    """Queues one copy in the order of vLLM's handler."""
    if after:
        stream.wait_for(after)
    batch = fake_cuda.Engine(device_to_cpu=True).new_batch(1)
    batch.src_ptrs[0], batch.dst_ptrs[0] = source.data_ptr(), destination.data_ptr()
    batch.sizes[0] = source.nbytes
    stream.submit(batch, 1)
    return stream


def test_a_long_line_of_copies_runs_in_order():
    cells, last = torch.zeros(5000, dtype=torch.int32), None
    cells[0] = 7
    for source, destination in zip(cells, cells[1:]):
        last = copy(fake_cuda.Stream(), source, destination, after=last)
    assert not last.done() and not cells[1:].any()
    assert last.done() and (cells == 7).all()


def test_a_wait_does_not_run_what_the_other_stream_took_on_later():
    source, (first, second, third) = torch.ones(1), torch.zeros(3, 1)
    reused = copy(fake_cuda.Stream(), source, first)
    waiting = copy(fake_cuda.Stream(), source, second, after=reused)
    reused.synchronize()
    copy(reused, source, third)
    waiting.synchronize()
    assert (first, second, third) == (1, 1, 0)
