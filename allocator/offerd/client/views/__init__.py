"""What the master reports, as plain values. Times are seconds since the Unix epoch."""

from offerd.client.views.access import AuditEntry, Grant, RemovedUser, UserInfo
from offerd.client.views.cluster import (
    AgentInfo,
    ClusterInfo,
    FrameworkInfo,
    Load,
    PoolInfo,
    Relation,
    RelationList,
    Tally,
)
from offerd.client.views.explanation import (
    Bound,
    Explanation,
    Placement,
    Rejection,
    RejectionDetail,
    RulesInfo,
    Standing,
)
from offerd.client.views.jobs import DryRun, JobInfo, JobList, Requeued, Scaled, Submission
from offerd.client.views.operations import ScaleDownAdvice, UsageReport, UsageRow, Verdict
from offerd.client.views.roles import ChangedRole, ChildDefaults, RoleInfo
from offerd.client.views.values import Amounts
from offerd.client.views.work import (
    Attempt,
    Killed,
    Output,
    Progress,
    Result,
    TaskInfo,
    TaskList,
    Transcript,
)

__all__ = [
    "AgentInfo",
    "Amounts",
    "Attempt",
    "AuditEntry",
    "Bound",
    "ChangedRole",
    "ChildDefaults",
    "ClusterInfo",
    "DryRun",
    "Explanation",
    "FrameworkInfo",
    "Grant",
    "JobInfo",
    "JobList",
    "Killed",
    "Load",
    "Output",
    "Placement",
    "PoolInfo",
    "Progress",
    "Rejection",
    "RejectionDetail",
    "Relation",
    "RelationList",
    "RemovedUser",
    "Requeued",
    "Result",
    "RoleInfo",
    "RulesInfo",
    "ScaleDownAdvice",
    "Scaled",
    "Standing",
    "Submission",
    "Tally",
    "TaskInfo",
    "TaskList",
    "Transcript",
    "UsageReport",
    "UsageRow",
    "UserInfo",
    "Verdict",
]
