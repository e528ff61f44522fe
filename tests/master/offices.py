"""A master's office in the test's own loop."""

from contextlib import suppress

from offerd.errors import Unreachable
from offerd.master.access.records import Kind, Principal, hash_secret
from offerd.master.config import MasterConfig
from offerd.master.office import Office
from offerd.master.stores.base import Member
from offerd.master.stores.pin import Pin
from tests.sdk.support import until

TOKEN = "token"
MEMBER = Member("", "here:1", (Principal("admin", Kind.OPERATOR, hash_secret(TOKEN)),))


def office_on(store, directory, **settings):
    config = MasterConfig.model_validate(settings)
    return Office(config, store, MEMBER, Pin(directory, config.etcd).check)


async def in_office(office):
    def shell():
        with suppress(Unreachable):
            return office.shell

    return await until(shell)
