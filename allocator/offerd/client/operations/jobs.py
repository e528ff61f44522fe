"""Runs jobs, follows them and stops them."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, Unpack

from offerd.client import views
from offerd.client.operations.base import Caller, local_user, utf8
from offerd.client.options import JobOptions, TaskOptions, shape_and_rules
from offerd.client.output import Bookmark, transcribe
from offerd.core.command import Command
from offerd.errors import Invalid, Unreachable
from offerd.v1 import operator_pb2 as pb
from offerd.v1.operator_pb2_grpc import OperatorServiceStub
from offerd.wire import encode_command, encode_resources, encode_rules


class JobCalls(Caller):
    def submit(
        self,
        command: Command | Sequence[str],
        *,
        count: int = 1,
        role: str = "",
        name: str = "",
        **options: Unpack[TaskOptions],
    ) -> str:
        """Queue a job, and return its id."""
        if isinstance(command, str):
            raise Invalid(f"a command is a list of words, such as ['sh', '-c', {command!r}]")
        if not isinstance(command, Command):
            command = Command(tuple(command))
        if not 0 < count < 2**63:
            raise Invalid(f"a job has from 1 to 100,000,000 tasks, not {count:,}")
        shape, rules = shape_and_rules(options)
        with utf8():
            request = pb.SubmitJobRequest(
                name=name,
                user=local_user(),
                role=role,
                resources=encode_resources(shape),
                rules=encode_rules(rules),
                command=encode_command(command),
                count=count,
            )
        doubt = "The job may have been queued: see `offerd ps`"
        reply = self._ask_once(lambda stub, **how: stub.SubmitJob(request, **how), doubt)
        return str(reply.job_id)

    def run(self, command: Command | Sequence[str], **options: Unpack[JobOptions]) -> views.Result:
        """Run a job to its end, and gather its output."""
        job_id = self.submit(command, **options)
        output = transcribe(self.logs(job_id, follow=True))
        return views.Result(self.wait(job_id), output)

    def watch(self, id: str) -> Generator[views.Progress, None, None]:
        """Yield progress at once, then after changes, until every task has ended."""
        with utf8():
            request = pb.WatchRequest(id=id)

        def read(stub: OperatorServiceStub, **how: Any) -> Iterator[views.Progress]:
            for message in stub.Watch(request, **how):
                request.id = message.id  # A prefix may not stay unique.
                yield views.Progress.decode(message)
                if message.done:
                    return
            raise Unreachable("the master stopped before the job did")

        return self._dialer.follow(read)

    def progress(self, id: str) -> views.Progress:
        with closing(self.watch(id)) as updates:
            return next(updates)

    def wait(self, id: str) -> views.Progress:
        """Return once every task has ended."""
        return next(progress for progress in self.watch(id) if progress.done)

    def logs(self, id: str, *, follow: bool = False) -> Iterator[views.Output]:
        """Yield what tasks wrote, each byte once. With `follow`, go on until all have ended."""
        with utf8():
            request = pb.ReadLogsRequest(id=id, follow=follow)
        bookmark = Bookmark()
        return self._dialer.follow(
            lambda stub, **how: bookmark.skip_read(stub.ReadLogs(request, **how))
        )

    def kill(self, id: str) -> views.Killed:
        """Stop a task or a job, or tear a framework down. This does not wait for the tasks."""
        reply = self._ask(lambda stub, **how: stub.Kill(pb.KillRequest(id=id), **how))
        return views.Killed(reply.id, reply.tasks)

    def tasks(self, id: str = "", *, limit: int = 0) -> views.TaskList:
        """List the tasks of `id`, or all: the live, the pending, then the latest to end."""
        pages = self._ask(
            lambda stub, **how: list(stub.ListTasks(pb.ListTasksRequest(id=id, limit=limit), **how))
        )
        tasks = (views.TaskInfo.decode(task) for page in pages for task in page.tasks)
        return views.TaskList(tuple(tasks), pages[0].total)
