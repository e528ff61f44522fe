"""The store of several masters, one of which leads."""

from offerd.master.stores.etcd.store import open_etcd

__all__ = ["open_etcd"]
