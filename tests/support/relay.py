"""A TCP relay on loopback that stands for a NAT gateway, or for a proxy."""

import select
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass


@dataclass
class Link:
    """One connection of a client's."""

    forgotten: bool = False
    open: bool = True


class Relay:
    """Passes each connection on to one port. With ``tunnels``, it first answers a proxy's CONNECT."""

    def __init__(self, listener, target, tunnels):
        self._listener, self._target, self._tunnels = listener, target, tunnels
        self.port = listener.getsockname()[1]
        self.links = []
        #: How often a client wrote to a connection that had been forgotten.
        self.resets = 0
        self.closed = False
        #: While this is set, every connection is closed as soon as it is used, as if the server were gone.
        self.cut = False

    def forget(self):
        """Drop every connection in silence. Its client gets no FIN, only a reset when it next writes."""
        for link in self.links:
            link.forgotten = True

    def still_open(self):
        return sum(link.open for link in self.links)

    def accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.links.append(link := Link())
                threading.Thread(target=self._carry, args=(client, link), daemon=True).start()

    def _carry(self, client, link):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tunnels:
                with client.makefile("rb", buffering=0) as head:
                    while head.readline().strip():
                        pass
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            self._pump(client, server, link)
        link.open = False

    def _pump(self, client, server, link):
        while not self.closed:
            for end in select.select([client] if link.forgotten else [client, server], [], [], 0.1)[0]:
                if link.forgotten and end is server:
                    continue
                if not (data := end.recv(2**16)) or self.cut:
                    return
                if link.forgotten:
                    self.resets += 1
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    return
                (server if end is client else client).sendall(data)


@contextmanager
def relay_to(port, *, tunnels=False):
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        relay = Relay(listener, port, tunnels)
        threading.Thread(target=relay.accept, daemon=True).start()
        try:
            yield relay
        finally:
            relay.closed = True
            listener.shutdown(socket.SHUT_RDWR)
