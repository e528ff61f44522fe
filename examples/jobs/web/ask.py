"""Find the replicas through `offerd ps --json`, and print the first answer."""

import json
import subprocess
import sys
import time
from http.client import HTTPConnection, HTTPException

PATIENCE_SECONDS = 30


def replicas():
    tasks = json.loads(subprocess.check_output(["offerd", "ps", "web", "--json"]))
    return [(task["hostname"], task["ports"][0]) for task in tasks if task["state"] == "running"]


def ask(addresses):
    """A replica may be starting or stopping, so any client must try the next."""
    for host, port in addresses:
        connection = HTTPConnection(host, port, timeout=10)
        try:
            connection.request("GET", "/")
            return connection.getresponse().read().decode().strip()
        except (OSError, HTTPException):
            continue
        finally:
            connection.close()
    return None


if __name__ == "__main__":
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (answer := ask(replicas())):
        if time.monotonic() > deadline:
            sys.exit("no replica answers; `offerd jobs` says why")
        time.sleep(1)
    print(answer)
