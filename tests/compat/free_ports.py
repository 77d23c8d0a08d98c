"""Prints the first of N consecutive free loopback ports."""

import random
import socket
import sys


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


count = int(sys.argv[1])
# Below the ports that systems give to outgoing connections.
starts = random.sample(range(10_000, 20_000), 100)
print(next(start for start in starts if all(map(is_free, range(start, start + count)))))
