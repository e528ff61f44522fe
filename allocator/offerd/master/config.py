"""The master's config file: the core's settings, and the shell's own."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from offerd.core.fields import Duration, Model, Period
from offerd.core.names import check_role
from offerd.core.policy.roles import check_roles
from offerd.core.settings import Settings
from offerd.errors import Invalid
from offerd.schema import check_model
from offerd.tomlfile import read_toml


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise Invalid(f"{path!r} must be an absolute path")
    return str(PurePosixPath(path))


def _etcd_url(text: str) -> str:
    """As with etcdctl, the scheme may be left out. So may etcd's usual port."""
    parts = re.fullmatch(r"(?:(https?)://)?([\w.-]+|\[[\da-f:.]+\])(?::(\d{1,5}))?/?", text.lower())
    if not parts or not 0 < int(parts[3] or 2379) < 2**16:
        shown = re.sub(r"[^/]*@", "...@", text)  # It may hold a password.
        raise Invalid(f"{shown!r} is not a URL such as http://HOST:2379 or https://HOST:2379")
    return f"{parts[1] or 'http'}://{parts[2]}:{parts[3] or 2379}"


class MetricsSettings(Model):
    max_agents: int = Field(default=1000, ge=0)  # A larger cluster has no per-agent series.
    token: bool = False  # Whether /metrics wants one.


class MesosSettings(Model):
    listen: str = ""  # Empty: no Mesos API.
    anonymous: Annotated[str, AfterValidator(check_role)] | None = None  # For those with no token.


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
    endpoints: tuple[Annotated[str, AfterValidator(_etcd_url)], ...] = ()  # None: SQLite.
    prefix: str = Field(default="/offerd", min_length=1)
    lease_ms: Period = Field(default=3000, alias="lease")
    compact_every_ms: Duration = Field(default=300_000, alias="compact_every")  # Zero: never.
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    user: str = ""
    password_file: Path | None = None

    @property
    def is_used(self) -> bool:
        return bool(self.endpoints)

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise Invalid("a client certificate needs both cert and key")
        if bool(self.user) != bool(self.password_file):
            raise Invalid("user and password_file go together")
        if (self.ca or self.cert) and any(url.startswith("http:") for url in self.endpoints):
            raise Invalid("with ca or cert, every endpoint must start with https://")
        return self


class MasterConfig(Settings):
    listen: str = "127.0.0.1:7050"
    http: str = "127.0.0.1:7080"
    advertise: str = ""  # The host in `connection.toml`. Empty: the one that it listens on.
    insecure: bool = False
    shared_paths: tuple[Annotated[str, AfterValidator(_absolute)], ...] = ()
    heartbeat_ms: Period = Field(default=5000, alias="heartbeat")
    report_ms: Period = Field(default=5000, alias="report")
    metrics: MetricsSettings = MetricsSettings()
    mesos: MesosSettings = MesosSettings()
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
