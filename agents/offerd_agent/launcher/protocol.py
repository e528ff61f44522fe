"""What agent and launcher say to each other: JSON objects, one a line, told apart by `kind`.

From the agent:
  attach    stop_on_detach
  start     id, argv, env, cwd, sandbox, output, max_output_bytes, signal, grace_seconds,
            user (name, uid, gid, groups; or null), leased, [gpus], [executor],
            request (cpus, mem_mib, revocable), cgroups (where to make them; or null), max_processes
  lease     heard_ms, length_ms: it replaces the last one, for all leased tasks
  kill      id, [most_grace_seconds], [cause: fields for its `ended`]
  resize    id, request: new limits for a running task
  conclude  id, status: the outcome of an executor's task, to be kept and answered with `ended`
  forget    ids
  measure
  stop_all

From the launcher:
  hello     protocol, version, pid, and `launches`: the last `started` or `ended` of each
  started   id, pid, start_time, sandbox, and the order's request, leased, executor and
            gpus: {device: thousandths}; in a `hello` also `dying`
  ended     id, and one of: `returncode` with `killed` and `usage`; `error` with `exit_code`;
            `lost`; `reported` (a status). Its cause, if any: `lease_expired`, `over_limit_mib`,
            `eviction` (a message), or `host_out_of_memory` with `revocable`
  measured  cpu_seconds (all it ever ran), tasks: {id: [age_seconds, cpu_seconds, mem_bytes]}
"""

import json
from collections.abc import Iterable
from typing import Any

PROTOCOL = 4
SOCKET_NAME = "socket"

Message = dict[str, Any]


def sandbox_of(start: Message) -> str:
    """As the task's processes know it."""
    sandbox: str = start["env"]["OFFERD_SANDBOX"]
    return sandbox


def encode(messages: Iterable[Message]) -> bytes:
    return "".join([json.dumps(message) + "\n" for message in messages]).encode()


class Decoder:
    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Return the messages that `data` completes."""
        end, newline, rest = data.rpartition(b"\n")
        if not newline:
            self._partial += rest
            return []
        lines, self._partial = self._partial + end, bytearray(rest)
        messages: list[Message] = json.loads(b"[" + lines.replace(b"\n", b",") + b"]")
        return messages
