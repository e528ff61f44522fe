"""Lets callers name their own jobs where an id is asked for."""

from contextlib import suppress

from offerd.errors import Invalid, NotFound
from offerd.master.lookup import find_job
from offerd.master.services.guard import Call


def as_id(call: Call, text: str) -> str:
    """The id of the caller's latest job of this name, or of its task NAME.N. Else the text."""
    with suppress(NotFound, Invalid):
        return find_job(call.shell.state, text, call.principal.id).id
    name, _, index = text.rpartition(".")
    if index.isdecimal():
        with suppress(NotFound, Invalid):
            return f"{find_job(call.shell.state, name, call.principal.id).id}.{index}"
    return text
