"""The faulty network does to packets what the scenarios say it does."""

import socket
import time
from contextlib import suppress

from wardmesh.experiments.faults.wire import HERE, private_wire


def test_it_delays_loses_and_cuts(root):
    before = socket.if_nameindex()
    with private_wire(seed=0) as wire, socket.socket(type=socket.SOCK_DGRAM) as end:
        end.bind((HERE, 9000))
        end.settimeout(30)
        wire.delay_s, wire.cut_off, began = 0.2, 3, time.monotonic()
        for link in ("1.3", "3.2", "1.2"):
            end.sendto(link.encode(), (f"10.99.{link}", 9000))
        assert end.recv(10) == b"1.2"
        assert time.monotonic() - began >= 0.2

        wire.loss, arrived = 0.5, 0
        for _ in range(100):
            end.sendto(b"x", ("10.99.1.2", 9000))
        with suppress(TimeoutError):
            while end.recv(10):
                arrived += 1
                end.settimeout(1)
        assert 30 < arrived < 70
    assert socket.if_nameindex() == before
