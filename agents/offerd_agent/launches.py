"""Every launch that the agent knows, and the updates that the master has yet to hear."""

import asyncio
import logging
import os
import pwd
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

from offerd.core.status import Reason, Status, TaskState
from offerd.errors import Invalid
from offerd.v1 import agent_pb2
from offerd.wire import decode_command, decode_resources
from offerd_agent.gpus.inventory import VISIBLE
from offerd_agent.gpus.queue import GpuQueue
from offerd_agent.launcher.protocol import Message
from offerd_agent.launcher_link import LauncherLink
from offerd_agent.workdir import WorkDir, check_launch_id

log = logging.getLogger(__name__)

_STAGING = Status(TaskState.STAGING)
_RUNNING = Status(TaskState.RUNNING)
_FINISHED = Status(TaskState.FINISHED, 0, Reason.EXITED)
_LOST = Status(TaskState.LOST, None, Reason.LAUNCHER_LOST, "the launcher died, or its host did")
_NEVER_STARTED = Status(TaskState.KILLED, None, Reason.KILLED, "killed while it waited for a GPU")
_UNKNOWN = Status(TaskState.KILLED, None, Reason.UNKNOWN_TASK, "killed before it reached the agent")


class Launches:
    def __init__(
        self,
        work_dir: WorkDir,
        agent_name: str,
        launcher: LauncherLink,
        gpus: GpuQueue,
        max_output_bytes: int,
        news: asyncio.Event,
    ) -> None:
        self.live: dict[str, Status] = {}
        self.ended: dict[str, Status] = {}  # Until the master acknowledges them.
        self.unsent: dict[str, Status] = {}
        self.on_end: Callable[[str], None] = lambda launch_id: None
        self.gpus = gpus
        self._work_dir = work_dir
        self._agent_name = agent_name
        self._launcher = launcher
        self._max_output_bytes = max_output_bytes
        self._news = news
        self._login = _login_environment()
        self._stopping = False

    def start(self, launch: agent_pb2.Launch) -> None:
        launch_id = launch.launch_id
        if self._stopping or launch_id in self.live or launch_id in self.ended:
            return
        try:
            order = self._start_order(launch)
            if gpu_milli := decode_resources(launch.resources).quantities.get("gpus"):
                self.gpus.add(order, gpu_milli)
            else:
                self._launcher.send(order)
            self.live[launch_id] = _STAGING
        except Invalid as error:
            self._update(launch_id, Status(TaskState.FAILED, 126, Reason.START_FAILED, str(error)))

    def kill(self, launch_id: str) -> None:
        if launch_id in self.gpus.waiting:
            self._update(launch_id, _NEVER_STARTED)
        elif launch_id in self.live:
            self._launcher.send({"kind": "kill", "id": launch_id})
        elif launch_id not in self.ended:
            self._update(launch_id, _UNKNOWN)

    def stop_all(self) -> None:
        self._stopping = True
        for launch_id in list(self.gpus.waiting):
            self.kill(launch_id)
        self._launcher.send({"kind": "stop_all"})

    def acknowledge(self, launch_ids: Iterable[str]) -> None:
        if forgotten := [each for each in launch_ids if self.ended.pop(each, None)]:
            self._launcher.send({"kind": "forget", "ids": forgotten})

    def repeat_updates(self) -> None:
        """What was sent on an earlier stream may never have arrived."""
        running = {each: status for each, status in self.live.items() if status is _RUNNING}
        self.unsent = running | self.ended

    async def attach(self) -> None:
        """Take the launcher's word for what runs. What it was given and does not know is lost."""
        entrusted = self.live.keys() - self.gpus.waiting.keys()
        for event in await self._launcher.attach():
            entrusted.discard(event["id"])
            self._on_event(event)
        for launch_id in entrusted:
            self._update(launch_id, _LOST)

    async def follow_launcher(self) -> None:
        while True:
            await self._launcher.listen(self._on_event)
            log.error("the launcher died; starting another", extra={"tasks": len(self.live)})
            await self.attach()

    def _on_event(self, event: Message) -> None:
        if shares := event.get("gpus"):  # After a restart, only the launcher remembers them.
            self.gpus.pool.held[event["id"]] = shares
        self._update(event["id"], _status_of(event))

    def _update(self, launch_id: str, status: Status) -> None:
        if launch_id in self.ended:
            return
        log.debug("launch changed", extra={"launch_id": launch_id, "state": status.state})
        self.unsent[launch_id] = status
        self._news.set()
        if status is _RUNNING:
            self.live[launch_id] = status
        else:
            self.live.pop(launch_id, None)
            self.ended[launch_id] = status
            self.gpus.release(launch_id)
            self.on_end(launch_id)

    def _start_order(self, launch: agent_pb2.Launch) -> Message:
        launch_id = check_launch_id(launch.launch_id)
        command = decode_command(launch.command)
        sandbox = self._work_dir.sandbox(launch_id)
        own = {
            "OFFERD_SANDBOX": sandbox,
            "OFFERD_AGENT": self._agent_name,
            "OFFERD_LAUNCH_ID": launch_id,
            VISIBLE: "",  # Until it is given some.
        }
        return {
            "kind": "start",
            "id": launch_id,
            "argv": command.argv,
            "env": {**self._login, **command.env, **own},
            "cwd": command.cwd or sandbox,
            "sandbox": sandbox,
            "output": self._work_dir.output(launch_id),
            "max_output_bytes": self._max_output_bytes,
            "signal": command.kill_signal,
            "grace_seconds": command.kill_grace_seconds,
        }


def _login_environment() -> dict[str, str]:
    login = {"HOME": "/", "USER": str(os.getuid()), "PATH": os.defpath}
    with suppress(KeyError):  # A container may run as a user who has no name.
        account = pwd.getpwuid(os.getuid())
        login |= {"HOME": account.pw_dir, "USER": account.pw_name}
    return {name: os.environ.get(name) or default for name, default in login.items()}


def _status_of(event: Message) -> Status:
    match event:
        case {"kind": "started"}:
            return _RUNNING
        case {"returncode": 0, "killed": False}:
            return _FINISHED
        case {"returncode": int(code), "killed": True}:
            exit_code = code if code >= 0 else 128 - code
            return Status(TaskState.KILLED, exit_code, Reason.KILLED, "killed on request")
        case {"returncode": int(code)} if code < 0:
            message = f"ended by signal {-code} ({signal.strsignal(-code)})"
            return Status(TaskState.FAILED, 128 - code, Reason.SIGNALLED, message)
        case {"returncode": int(code)}:
            return Status(TaskState.FAILED, code, Reason.EXITED, f"exited with {code}")
        case {"error": str(message), "exit_code": int(code)}:
            return Status(TaskState.FAILED, code, Reason.START_FAILED, message)
    return _LOST
