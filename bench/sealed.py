"""Runs a measurement as the peers run theirs: in network and PID namespaces of its own.

The network has only loopback. /proc lists only the run's processes, and none can outlive it.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from bench.harness import Sample

_UNSHARE = ("unshare", "--net", "--pid", "--kill-child", "--mount-proc")
_WITH_LOOPBACK = ("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh")  # It also reaps orphans.


def sealed(measure: Callable[..., Iterable[Sample]], *arguments: object) -> list[Sample]:
    rights = ("--map-root-user",) if os.geteuid() else ()
    output = subprocess.check_output(
        [*_UNSHARE, *rights, *_WITH_LOOPBACK, sys.executable, "-m", __name__],
        input=pickle.dumps(partial(measure, *arguments)),
        cwd=Path(__file__).parent.parent,
    )
    return [(name, value) for name, value in json.loads(output)]


if __name__ == "__main__":
    print(json.dumps(list(pickle.load(sys.stdin.buffer)())))
