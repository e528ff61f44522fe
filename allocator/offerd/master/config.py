"""The master's config file: the core's settings, and the shell's own."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from offerd.core.fields import Duration, Model, Period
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
    token: bool = False  # Whether /metrics wants one.


class TlsSettings(Model):
    cert: Path | None = None  # With any intermediate certificates after it.
    key: Path | None = None
    ca: Path | None = None  # Copied into connection files.

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if (self.cert is None) != (self.key is None) or (self.ca and not self.cert):
            raise Invalid("TLS needs both a certificate and its key")
        return self


class EtcdSettings(Model):
    endpoints: tuple[str, ...] = ()  # URLs. With none, the state is kept in SQLite.
    prefix: str = Field(default="/offerd", min_length=1)
    lease_ms: Period = Field(default=3000, alias="lease")
    compact_every_ms: Duration = Field(default=300_000, alias="compact_every")  # Zero: never.
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    user: str = ""
    password_file: Path | None = None


class MasterConfig(Settings):
    listen: str = "127.0.0.1:7050"
    http: str = "127.0.0.1:7080"
    advertise: str = ""  # The host in `connection.toml`. Empty: the one that it listens on.
    insecure: bool = False
    shared_paths: tuple[Annotated[str, AfterValidator(_absolute)], ...] = ()
    heartbeat_ms: Period = Field(default=5000, alias="heartbeat")
    report_ms: Period = Field(default=5000, alias="report")
    metrics: MetricsSettings = MetricsSettings()
    tls: TlsSettings = TlsSettings()
    etcd: EtcdSettings = EtcdSettings()


def load_config(path: Path | None, flags: Mapping[str, object]) -> MasterConfig:
    """Flags that were given override the file. They go by their keys, such as "gate.mode"."""
    document = read_toml(path) if path else {}
    check_roles(check_model(MasterConfig, document, str(path)), str(path))
    for name, value in flags.items():
        table, _, key = name.rpartition(".")
        if value:
            (document.setdefault(table, {}) if table else document)[key] = value
    return check_model(MasterConfig, document, "the flags")
