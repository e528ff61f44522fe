"""Run a command once on each of N hosts: a framework that chooses among classic offers.

python examples/one_per_host.py 1 uname -a
"""

import argparse
import asyncio
import sys

import offerd

NEEDS = "cpus:0.1;mem:32"


async def main(hosts: int, command: list[str]) -> bool:
    agents: dict[offerd.Task, str] = {}
    outcomes: list[offerd.TaskState] = []
    async with offerd.Framework("one-per-host", classic=True) as framework:
        print(f"looking for {hosts} host(s) with {NEEDS} free", flush=True)
        async for event in framework:
            match event:
                case offerd.Offer(agent=agent):
                    if len(agents) < hosts and agent not in agents.values() and event.fits(NEEDS):
                        [task] = framework.accept(event, [offerd.TaskSpec(command, NEEDS)])
                        agents[task] = agent
                    else:
                        framework.decline(event, refuse_seconds=60)
                case offerd.Update(task, offerd.Status(offerd.TaskState.LOST)):
                    del agents[task]  # Look again, at every agent.
                    framework.revive()
                case offerd.Update(task, status) if status.state.terminal:
                    outcomes.append(status.state)
                    how = f"{status.state}, {len(outcomes)} of {hosts}"
                    print(f"{agents[task]}: {how} (offerd logs {task.launch_id})", flush=True)
                    if len(outcomes) == hosts:
                        break
    return set(outcomes) == {offerd.TaskState.FINISHED}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a command once on each of N hosts.")
    parser.add_argument("hosts", metavar="N", type=int)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if given.hosts < 1 or not given.command:
        parser.error("give a number of hosts from 1, and then a command")
    sys.exit(0 if asyncio.run(main(given.hosts, given.command)) else 1)
