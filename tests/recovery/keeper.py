"""A framework that runs two tasks on `far`, and replaces a lost one on `near` without delay.

It prints each update. Both copies of the at-most-once task want one lock, so the second exits with
75 if any process of the first is alive.
"""

import asyncio
from pathlib import Path

import offerd

SMALL = "cpus:0.1;mem:16"
ORDINARY = ("sh", "-c", "echo $$ >> ordinary; exec sleep 600")
LOCKED = ("flock", "--nonblock", "--conflict-exit-code", "75", "lock")
STUBBORN = (*LOCKED, "sh", "-c", "trap '' TERM; echo $$ >> once; sleep 600")


async def main(directory):
    commands = {
        "ordinary": offerd.Command(ORDINARY, cwd=directory),
        "once": offerd.Command(STUBBORN, cwd=directory, at_most_once=True),
        "replacement": offerd.Command((*LOCKED, "true"), cwd=directory),
    }
    async with offerd.Framework("keeper") as framework:
        for name in ("ordinary", "once"):
            framework.request(name, SMALL, 1, require="place=far")
        async for event in framework:
            match event:
                case offerd.Offer(request_id=name):
                    framework.accept(event, [offerd.TaskSpec(commands[name], id=name)])
                case offerd.Update(task, status):
                    print(task.id, status.state, status.reason, flush=True)
                    if status.state == "lost":
                        framework.request("replacement", SMALL, 1, require="place=near")


if __name__ == "__main__":
    asyncio.run(main(str(Path.cwd())))
