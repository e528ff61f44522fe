"""The master's config file: the core's settings, and the shell's own."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from offerd.core.fields import Model, Period
from offerd.core.policy.roles import check_roles
from offerd.core.settings import Settings
from offerd.errors import Invalid
from offerd.schema import check_model
from offerd.tomlfile import read_toml


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise Invalid(f"{path!r} must be an absolute path")
    return str(PurePosixPath(path))


class MetricsSettings(Model):
    max_agents: int = Field(default=1000, ge=0)  # A larger cluster has no per-agent series.


class MasterConfig(Settings):
    listen: str = "127.0.0.1:7050"
    http: str = "127.0.0.1:7080"
    advertise: str = ""  # The host in `connection.toml`. Empty: the one that it listens on.
    insecure: bool = False
    shared_paths: tuple[Annotated[str, AfterValidator(_absolute)], ...] = ()
    heartbeat_ms: Period = Field(default=5000, alias="heartbeat")
    report_ms: Period = Field(default=5000, alias="report")
    metrics: MetricsSettings = MetricsSettings()


def load_config(path: Path | None, gate_mode: str | None = None, **flags: Any) -> MasterConfig:
    """Flags that were given override the file."""
    config = check_model(MasterConfig, read_toml(path) if path else {}, str(path))
    check_roles(config, str(path))
    changes = {name: value for name, value in flags.items() if value}
    if gate_mode:
        changes["gate"] = config.gate.model_copy(update={"mode": gate_mode})
    return config.model_copy(update=changes)
