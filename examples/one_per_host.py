"""Run a command once on each of N hosts: a framework that chooses among classic offers.

python examples/one_per_host.py 3 uname -a
"""

import asyncio
import sys

import offerd

NEEDS = "cpus:0.1;mem:32"


async def main(hosts: int, command: list[str]) -> bool:
    agents: dict[offerd.Task, str] = {}
    outcomes: list[offerd.TaskState] = []
    async with offerd.Framework("one-per-host", classic=True) as framework:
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
                    print(f"{agents[task]}: {status.state} (offerd logs {task.launch_id})")
                    outcomes.append(status.state)
                    if len(outcomes) == hosts:
                        break
    return set(outcomes) == {offerd.TaskState.FINISHED}


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main(int(sys.argv[1]), sys.argv[2:])) else 1)
