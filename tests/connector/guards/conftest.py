"""The guards, each alone, under a clock that only the test moves."""

import ctypes
from types import SimpleNamespace

import pytest


class Clock:
    now = 100.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


class Agent:
    """A NIXL agent in one address space. Its reads end when `state` says so."""

    def __init__(self):
        self.state, self.registered, self.sent = "DONE", 0, []

    def get_reg_descs(self, descs, _):
        return descs

    get_xfer_descs = get_reg_descs

    def register_memory(self, descs, backends):
        self.registered += 1

    def initialize_xfer(self, _, local, remote, peer):
        return local, remote

    def transfer(self, handle):
        pass

    release_xfer_handle = transfer

    def check_xfer_state(self, handle):
        for (to, size, _), (source, *_) in zip(*handle) if self.state == "DONE" else ():
            ctypes.memmove(to, source, size)
        return self.state

    def send_notif(self, _, notif_msg):
        self.sent.append(notif_msg)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def agent():
    return Agent()


@pytest.fixture
def boards(agent):
    """A peer's status board, and our reader of it."""
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import status_board

    board, reader = status_board.StatusBoard(), status_board.BoardReader()
    board.attach(agent, ())
    reader.attach(agent, ())
    reader.add_peer("agent", board.address)
    return SimpleNamespace(theirs=board, reader=reader)
