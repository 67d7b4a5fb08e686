"""Records every address that a command and its children try to reach, native libraries included."""

import os
import re

from tests.servers import find_program

_ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?"([0-9a-f.:]+)"')


class NetworkTrace:
    """Run the command after `prefix`, in `environment`, which has none of the variables that pytest sets."""

    def __init__(self, directory):
        self._path = directory / "trace.txt"
        calls = "trace=connect,sendto,sendmsg,sendmmsg"
        # -D detaches strace, so that the process which a test starts and signals is the command itself.
        self.prefix = [find_program("strace"), "-D", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", self._path]
        self.environment = {"PATH": os.defpath, "HOME": str(directory), "LANG": "C.UTF-8"}

    def get_addresses(self):
        """Return the (host, port) pairs. A DNS query shows as port 53.

        Port 0 is left out: the C library connects to it only to rank the machine's own addresses.
        """
        return {(host, int(port)) for port, host in _ADDRESS.findall(self._path.read_text()) if port != "0"}
