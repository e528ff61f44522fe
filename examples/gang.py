"""Pass a token around a ring of N tasks: a gang whose members talk over their assigned ports.

python examples/gang.py 3
"""

import argparse
import asyncio
import sys

import offerd

MEMBER = """
import os, socket, time

rank, size = int(os.environ["OFFERD_GANG_RANK"]), int(os.environ["OFFERD_GANG_SIZE"])
peers = [peer.rsplit(":", 1) for peer in os.environ["OFFERD_GANG_PEERS"].split(",")]
peers = [(host.strip("[]"), int(port)) for host, port in peers]
server = socket.create_server(peers[rank])

def receive():
    return server.accept()[0].makefile().read()

def send(token):
    while True:
        try:
            with socket.create_connection(peers[(rank + 1) % size]) as connection:
                return connection.sendall(token.encode())
        except ConnectionRefusedError:  # The next member is not listening yet.
            time.sleep(0.05)

send((receive() if rank else "") + os.environ["OFFERD_AGENT"] + " ")
if rank == 0:
    print("the token went through", receive())
"""


async def main(size: int) -> bool:
    async with offerd.Framework("ring") as framework:
        gang = framework.launch_gang(
            [["python3", "-c", MEMBER]] * size,
            "cpus:0.1;mem:32;ports:1",
            spread="host",
            time_limit="1m",
        )
        statuses = await gang
    for rank, task in enumerate(gang):
        where = " ".join(f"{task.hostname}:{port}" for port in task.ports)
        print(f"rank {rank} at {where}: {task.status.state} (offerd logs {task.launch_id})")
    return all(status.state is offerd.TaskState.FINISHED for status in statuses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Pass a token around a ring of tasks.")
    parser.add_argument("size", type=int, nargs="?", default=3)
    sys.exit(0 if asyncio.run(main(parser.parse_args().size)) else 1)
