"""Refuses every connection and name look-up beyond loopback. On PYTHONPATH, it guards child processes too."""

import ipaddress
import sys


class LeftLoopback(BaseException):
    """Not an Exception, so that no SDK can swallow it or retry."""


def _is_local(host):
    if isinstance(host, bytes):
        host = host.decode()
    if host in (None, "", "localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _guard(event, args):
    if event in ("socket.connect", "socket.sendto"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = args[0]
    else:
        return
    if not _is_local(host):
        raise LeftLoopback(f"Tests may reach loopback only, not {host!r}.")


sys.addaudithook(_guard)
