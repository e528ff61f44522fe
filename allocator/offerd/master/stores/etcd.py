"""The store of several masters, one of which leads."""

from contextlib import AbstractAsyncContextManager

from offerd.master.config import EtcdSettings
from offerd.master.stores.base import Member, Store


def open_etcd(
    settings: EtcdSettings, member: Member | None = None
) -> AbstractAsyncContextManager[Store]:
    raise NotImplementedError
