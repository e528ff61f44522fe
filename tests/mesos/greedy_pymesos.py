"""A pymesos framework that takes a core from every offer. It runs in the clients' environment."""

import itertools
import sys

from pymesos import MesosSchedulerDriver, Scheduler

CORE = {"name": "cpus", "type": "SCALAR", "scalar": {"value": 1}}


class Greedy(Scheduler):
    numbers = itertools.count()

    def registered(self, driver, *_):
        print("subscribed", flush=True)

    reregistered = registered

    def resourceOffers(self, driver, offers):  # noqa: N802
        for offer in offers:
            name = f"mesos-{next(self.numbers)}"
            task = {"name": name, "task_id": {"value": name}, "agent_id": offer["agent_id"]}
            task |= {"command": {"value": "exec sleep 600"}, "resources": [CORE]}
            has_core = any(each["name"] == "cpus" for each in offer["resources"])
            driver.launchTasks(offer["id"], [task] * has_core, {"refuse_seconds": 0})

    def statusUpdate(self, driver, status):  # noqa: N802
        print(status["task_id"]["value"], status["state"], flush=True)


info = {"user": "root", "name": "greedy-pymesos", "failover_timeout": 600}
MesosSchedulerDriver(Greedy(), info, sys.argv[1]).run()
