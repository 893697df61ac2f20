"""Serving an ASGI app on 127.0.0.1, from a thread."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import trustme
import uvicorn


@contextmanager
def serve(app: Any, *, authority: trustme.CA | None = None) -> Iterator[int]:
    """Serve ``app`` on a free port, which is yielded. With an ``authority`` it speaks TLS."""
    chain = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() if authority else nullcontext()
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener, chain as pem:
        # Accepted sockets inherit this. Without it, a reply's body waits 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            app, log_config=None, log_level="critical", ssl_certfile=pem, timeout_keep_alive=120, ws="none"
        )
        config.load()
        if config.ssl:
            config.ssl.set_ecdh_curve("prime256v1")  # Where X25519 is slow, it dominates a burst of connections.
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise RuntimeError("The loopback server did not start.")
            time.sleep(0.01)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = server.force_exit = True
            thread.join(5)
