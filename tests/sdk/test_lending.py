"""Frameworks on lent room."""

from offerd import Framework, Offer, TaskSpec, TaskState
from tests.sdk.support import FOREVER, next_event, next_outcome, until

WHOLE_AGENT = "cpus:4"


async def test_launch_runs_an_evicted_task_again(running_cluster):
    async with Framework("guest", connection=running_cluster.connection) as framework:
        resumes = ["sh", "-c", '[ "$OFFERD_ATTEMPT" = 2 ] || exec sleep 600']
        loan = framework.launch(resumes, WHOLE_AGENT, revocable=True)
        await loan.started()
        assert loan.revocable
        assert (await framework.launch(["true"], WHOLE_AGENT)).exit_code == 0
        assert (await loan).state is TaskState.FINISHED
        assert (loan.attempt, loan.evicted) == (2, False)


async def test_an_evicted_task_can_be_killed_while_it_waits(running_cluster):
    async with Framework("guest", connection=running_cluster.connection) as framework:
        loan = framework.launch(FOREVER, WHOLE_AGENT, revocable=True)
        await loan.started()
        firm = framework.launch(FOREVER, WHOLE_AGENT)
        await until(lambda: loan.attempt == 2)
        loan.kill()
        firm.kill()
        assert [(await task).state for task in (loan, firm)] == [TaskState.KILLED] * 2


async def test_whoever_accepts_a_revocable_offer_hears_of_the_eviction(running_cluster):
    running_cluster.json("roles", "set", "guest", "--limit", "cpus:0", "--borrow")
    options = {"connection": running_cluster.connection, "accepts_revocable": True}
    async with Framework("guest", role=["guest", "owner"], **options) as framework:
        framework.request("r", WHOLE_AGENT, 1)
        offer = await next_event(framework, Offer)
        assert offer.revocable
        [task] = framework.accept(offer, [TaskSpec(FOREVER)])
        await task.started()
        framework.launch(["true"], WHOLE_AGENT, role="owner")
        update = await next_outcome(framework)
        assert (update.task, task.evicted, task.attempt) == (task, True, 1)
        assert update.usage == task.usage
