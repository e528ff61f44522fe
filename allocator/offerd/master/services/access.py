"""Principals and the audit log."""

from dataclasses import replace

from offerd.core.names import DEFAULT_ROLE, check_name
from offerd.errors import Conflict, Invalid, suggest
from offerd.master.access.records import Kind, Principal, hash_secret
from offerd.master.access.registry import new_token
from offerd.master.services.guard import Call, Service, rpc
from offerd.master.services.paging import pages
from offerd.v1 import access_pb2 as api
from offerd.v1 import access_pb2_grpc


class AccessService(Service, access_pb2_grpc.AccessServiceServicer):
    @rpc
    async def AddPrincipal(
        self, request: api.AddPrincipalRequest, call: Call
    ) -> api.AddPrincipalResponse:
        wanted, token = request.principal, new_token()
        if wanted.kind not in tuple(Kind):
            kinds = ", ".join(Kind)
            raise Invalid(f"the kind is one of {kinds}{suggest(wanted.kind, Kind)}")
        _check_new_name(wanted.name)
        _check_inheritance(call, wanted)
        principal = Principal(
            wanted.name,
            Kind(wanted.kind),
            hash_secret(token),
            tuple(wanted.roles),
            wanted.unix_user,
        )
        call.shell.registry.add(principal)
        call.audit("add_principal", principal.id, _rights(principal))
        return api.AddPrincipalResponse(token=token)

    @rpc
    async def SetPrincipal(
        self, request: api.SetPrincipalRequest, call: Call
    ) -> api.SetPrincipalResponse:
        principal, token = call.shell.registry.named(request.name), ""
        if request.new_token:
            _check_not_in_use(call, principal)
            principal = replace(principal, token_hash=hash_secret(token := new_token()))
        if request.HasField("unix_user"):
            principal = replace(principal, unix_user=request.unix_user)
        principal = replace(principal, roles=tuple(request.roles) or principal.roles)
        call.shell.registry.put(principal)
        call.audit("set_principal", principal.id, _rights(principal) + ", new token" * bool(token))
        return api.SetPrincipalResponse(principal=_describe(principal), token=token)

    @rpc
    async def RemovePrincipal(
        self, request: api.RemovePrincipalRequest, call: Call
    ) -> api.RemovePrincipalResponse:
        principal, state = call.shell.registry.named(request.name), call.shell.state
        _check_not_in_use(call, principal)
        call.shell.registry.remove(principal)
        call.audit("remove_principal", principal.id)
        infos = [framework.info for framework in state.frameworks.values()]
        return api.RemovePrincipalResponse(
            open_jobs=state.open_jobs[principal.id],
            frameworks=sum(each.principal == principal.id and not each.runs_jobs for each in infos),
        )

    @rpc
    async def ListPrincipals(self, _: object, call: Call) -> None:
        principals = sorted(call.shell.registry.principals.values(), key=lambda each: each.id)
        for page in pages(map(_describe, principals)):
            await call.write(api.ListPrincipalsResponse(principals=page))

    @rpc
    async def ListAudit(self, request: api.ListAuditRequest, call: Call) -> None:
        entries = (
            api.AuditEntry(
                at=each.at_ms / 1000,
                principal=each.principal,
                peer=each.peer,
                action=each.action,
                subject=each.subject,
                details=each.details,
            )
            for each in list(call.shell.registry.audit)[-request.limit :]
        )
        for page in pages(entries):
            await call.write(api.ListAuditResponse(entries=page))


def _check_new_name(name: str) -> None:
    if check_name("name", name).partition("@")[0] in ("admin", "agents"):
        raise Invalid(f"the name {name!r} is kept for the masters' own tokens")
    if name != name.strip():
        raise Invalid(f"the name {name!r} starts or ends with a space")
    if name == DEFAULT_ROLE:
        raise Invalid(f"{name!r} is the default role, and cannot be a name")


def _check_inheritance(call: Call, wanted: api.Principal) -> None:
    former = call.shell.registry.removed.get(wanted.name)
    if former and former.unix_user != wanted.unix_user and call.shell.state.open_jobs[former.id]:
        raise Conflict(
            f"the former {former.id} left jobs that run as {former.unix_user}; wait for them, "
            f"kill them, or pass --unix-user {former.unix_user}"
        )


def _check_not_in_use(call: Call, principal: Principal) -> None:
    for member in call.shell.store.members:
        if any(own.id == principal.id for own in member.principals):
            file = "agent.toml" if principal.kind is Kind.AGENT else "connection.toml"
            raise Invalid(
                f"{principal.id} is the master's own, at {member.address}: to replace its token, "
                f"delete {file} in that master's data directory and restart it"
            )


def _describe(principal: Principal) -> api.Principal:
    return api.Principal(
        name=principal.id,
        kind=principal.kind,
        roles=principal.roles,
        unix_user=principal.unix_user,
        built_in=principal.built_in,
    )


def _rights(principal: Principal) -> str:
    roles = f" in {', '.join(principal.roles)}" if principal.roles else ""
    unix_user = f", runs as {principal.unix_user}" if principal.unix_user else ""
    return f"{principal.kind}{roles}{unix_user}"
