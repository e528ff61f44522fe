"""Find the replicas through `offerd ps --json`, and print the first answer."""

import json
import subprocess
import sys
from http.client import HTTPConnection, HTTPException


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
    print(ask(replicas()) or sys.exit("no replica answers"))
