"""An executor that does what each task's name says. It uses only the standard library."""

import base64
import json
import os
import subprocess
import time
from http.client import HTTPConnection

ENDPOINT = os.environ["MESOS_AGENT_ENDPOINT"]
IDENTITY = {
    key: {"value": os.environ[f"MESOS_{key.upper()}"]} for key in ("framework_id", "executor_id")
}


def call(kind, payload):
    connection = HTTPConnection(ENDPOINT)
    body = json.dumps({**IDENTITY, "type": kind, kind.lower(): payload})
    connection.request("POST", "/api/v1/executor", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.status in (200, 202), response.read()
    return response


def report(task_id, state, **more):
    uuid = base64.b64encode(os.urandom(16)).decode()
    call("UPDATE", {"status": {"task_id": task_id, "state": state, "uuid": uuid, **more}})


def launch(task):
    task_id = task["task_id"]
    action = task_id["value"].partition("-")[0]
    pids = [os.getpid()]
    if action == "fork":
        pids.append(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    if action in ("eat", "gorge"):
        hoard.append(b"x" * (task["mib"] << 20))
    if action == "eat":
        time.sleep(1.2)  # Without cgroups, memory is looked at twice a second.
    report(task_id, "TASK_RUNNING", pids=pids)
    if action in ("finish", "eat", "last"):
        report(task_id, "TASK_FINISHED", pids=pids)
    if action == "last":
        os._exit(3)


hoard = []
events = call("SUBSCRIBE", {})
while size := events.readline():
    event = json.loads(events.read(int(size)))
    match event["type"]:
        case "LAUNCH":
            launch(event["launch"]["task"])
        case "KILL" if not event["kill"]["task_id"]["value"].startswith("deaf"):
            report(event["kill"]["task_id"], "TASK_KILLED")
        case "SHUTDOWN":
            print("asked to shut down", flush=True)
time.sleep(600)  # It outstays its welcome.
