"""What an agent is told when it starts."""

from dataclasses import dataclass
from pathlib import Path

from offerd_agent.load.source import LoadSource


@dataclass(frozen=True, slots=True)
class AgentConfig:
    work_dir: Path
    name: str = ""  # Empty: the host's name.
    resources: str = ""  # Mesos text. What it omits is detected.
    attributes: str = ""
    hostname: str = ""  # Empty: localhost if the master is on loopback, else the host's name.
    max_output: str = "128M"  # Kept of each stream of each task.
    task_user: str = ""  # A name or a number. Empty: the master's mapping, else nobody.
    # Agents that split one host each get one part of what is detected, and of the outside load.
    host_parts: int = 1
    host_part: int = 0
    stop_tasks_on_exit: bool = False
    # Takes the place of the host's other processes. All of it counts, whatever `host_parts` is.
    outside_load: LoadSource | None = None
