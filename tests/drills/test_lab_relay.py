"""The relay fails as a network does."""

import socket
import time

import pytest

from coordinator._servers import Relay
from tests.support import wait_for


@pytest.fixture
def line():
    """A relay, and the two ends of a connection through it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Relay(listener.getsockname()[1]) as relay,
        socket.create_connection(("127.0.0.1", relay.port), timeout=20) as client,
        listener.accept()[0] as server,
    ):
        server.settimeout(20)
        yield relay, client, server


def silent(end):
    end.settimeout(0.2)
    try:
        end.recv(1)
    except TimeoutError:
        return True
    finally:
        end.settimeout(20)
    return False


def test_a_cut_hides_data_and_a_close_until_healed(line):
    relay, client, server = line
    relay.cut()
    client.sendall(b"late")
    client.close()
    wait_for(lambda: relay.hindered)
    assert silent(server)
    relay.heal()
    assert server.makefile("rb").read() == b"late"


def test_a_cut_can_be_one_way(line):
    relay, client, server = line
    relay.cut("replies")
    client.sendall(b"?")
    assert server.recv(1) == b"?"
    server.sendall(b"!")
    assert silent(client)


def test_a_delay_holds_data_back(line):
    relay, client, server = line
    relay.delay(0.2)
    start = time.monotonic()
    client.sendall(b"?")
    assert server.recv(1) == b"?"
    assert time.monotonic() - start >= 0.2


def test_only_the_marked_request_loses_its_reply(line):
    relay, client, server = line
    relay.drop_next_reply(b"create")
    client.sendall(b"ping")
    server.sendall(server.recv(9))
    assert client.recv(9) == b"ping"
    client.sendall(b"create")
    server.sendall(server.recv(9))
    with pytest.raises(ConnectionResetError):
        client.recv(9)
    assert relay.dropped == 1


def test_refusing_breaks_old_and_new_connections(line):
    relay, client, _ = line
    relay.refuse()
    with pytest.raises(ConnectionResetError):
        client.recv(1)
    with (
        pytest.raises(ConnectionResetError),
        socket.create_connection(("127.0.0.1", relay.port), timeout=20) as new,
    ):
        new.recv(1)
