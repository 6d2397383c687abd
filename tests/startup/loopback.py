"""Keeps the tests, and every Python process that they start, from reaching another machine.

A cloud client that finds no credentials asks a metadata address for some. So each attempt to look
up or reach another host is refused before anything is sent, and is written to a log that fails the
test. The environment also tells those clients not to try.
"""

import atexit
import ipaddress
import os
import socket
import sys
import tempfile
from pathlib import Path

_LOG = "REPLAYTOOL_TEST_ATTEMPTS"
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_GCE_CHECK": "true",
}


def enforce():
    """Set up this process's environment for itself and its children, and start watching."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    descriptor, log = tempfile.mkstemp(prefix="replaytool-attempts-")
    os.close(descriptor)
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and os.unlink(log))
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(SETTINGS | {_LOG: log, "PYTHONPATH": os.pathsep.join(paths)})
    watch()


def watch():
    if not getattr(sys, "is_held_to_loopback", False):
        sys.is_held_to_loopback = True
        sys.addaudithook(_audit)


def take_attempts():
    """Return the hosts that something has tried to reach since the last call."""
    log = Path(os.environ[_LOG])
    if not log.stat().st_size:
        return []
    attempts = log.read_text().split()
    log.write_text("")
    return attempts


def _audit(event, arguments):
    if event in _LOOKUPS:
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        # Connecting a UDP socket sends nothing. Dask does it to learn this machine's address.
        if event == "socket.connect" and arguments[0].type == socket.SOCK_DGRAM:
            return
        host = arguments[1][0]
    else:
        return
    if not _is_this_machine(os.fsdecode(host or "localhost")):
        with open(os.environ.get(_LOG, os.devnull), "a") as log:
            print(host, file=log)
        raise ConnectionRefusedError(f"The tests may not reach {host}")


def _is_this_machine(host):
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in ("localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified
