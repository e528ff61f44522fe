"""What the master reports, as plain values. `Client` returns them, and --json prints them."""

from offerd.views.access import AuditEntry, Grant, RemovedUser, UserInfo
from offerd.views.cluster import (
    AgentInfo,
    ClusterInfo,
    FrameworkInfo,
    Load,
    PoolInfo,
    Relation,
    RelationList,
    Tally,
)
from offerd.views.explanation import (
    Bound,
    Explanation,
    Placement,
    Rejection,
    RejectionDetail,
    RulesInfo,
    Standing,
)
from offerd.views.files import Fetched, FetchedFile, Trouble
from offerd.views.jobs import DryRun, JobInfo, JobList, Requeued, Scaled, Submission
from offerd.views.operations import ScaleDownAdvice, UsageReport, UsageRow, Verdict
from offerd.views.roles import ChangedRole, ChildDefaults, RoleInfo
from offerd.views.values import Amounts
from offerd.views.work import (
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
    "Fetched",
    "FetchedFile",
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
    "Trouble",
    "UsageReport",
    "UsageRow",
    "UserInfo",
    "Verdict",
]
