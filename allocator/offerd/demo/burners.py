"""Real load that no framework asked for."""

import asyncio
import os
import subprocess
import sys

from offerd_agent.load.source import ProcessLoad

_MOST_BURNERS = 16
_CHECK_SECONDS = 1
# It also ends if the demo is killed outright.
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


class Burners:
    def __init__(self) -> None:
        self.load = ProcessLoad()

    async def burn_one_core(self) -> None:
        """Until cancelled. On a busy machine it takes several processes to get that much."""
        command = [sys.executable, "-I", "-S", "-c", _SPIN, str(os.getpid())]
        processes: list[subprocess.Popen[bytes]] = []
        cores = 0.0
        try:
            while True:
                if cores < 0.9 and len(processes) < _MOST_BURNERS:
                    processes.append(subprocess.Popen(command, start_new_session=True))
                    self.load.watch(processes[-1].pid)
                before = self.load.read().cpu_seconds
                await asyncio.sleep(_CHECK_SECONDS)
                cores = (self.load.read().cpu_seconds - before) / _CHECK_SECONDS
        finally:
            for process in processes:
                process.kill()
                process.wait()
