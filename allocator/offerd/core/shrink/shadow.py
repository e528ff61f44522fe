"""A copy of the books, on which tasks can be moved while the real cluster runs on."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from random import Random

from offerd.core.books.holds import NO_HOLDS
from offerd.core.books.parties import Agent
from offerd.core.books.records import Drain, Task
from offerd.core.placement.ask import Ask
from offerd.core.placement.candidates import Pick
from offerd.core.placement.placer import Placer
from offerd.core.policy.quota import Quota
from offerd.core.resources import Resources
from offerd.core.rules import NO_RULES, Rules
from offerd.core.state import State

_LEAVING = Drain("")


class Shadow:
    """Its agents are copies. It knows tasks, and no offers, frameworks or loans."""

    def __init__(self, real: State) -> None:
        self.state = State(real.settings, Random(0), real.epoch)
        self.state.now_ms = real.now_ms
        self.state.quota = Quota(real.quota.roles, self.state.agents)
        self.originals: dict[Agent, Agent] = {}
        self.asks: dict[Task, Ask] = {}
        self._real = real
        self._kinds: dict[Hashable, Ask] = {}
        self._homes: defaultdict[tuple[str, str], dict[Task, Agent]] = defaultdict(dict)
        self._placer: Placer | None = None

    def copy_agents(self) -> Iterator[None]:
        state, table = self.state, self.state.agents
        for original in list(self._real.agents):
            if self._real.agents.by_id.get(original.info.id) is not original:
                continue  # It has gone since the first was copied.
            agent = table.add(original.info)
            self.originals[agent] = original
            table.set_connected(agent, original.connected)
            table.set_drain(agent, original.drain)
            state.quota.notice_agent(agent.info)
            agent.tasks = {task.id: task for task in original.firm_tasks}
            agent.load, agent.busy_gpus = dict(original.load), original.busy_gpus
            state.gate.review(agent)
            for task in agent.tasks.values():
                state.set_aside(agent, task.role, task.resources)
                table.count_use(agent, task.resources, +1)
                self.asks[task] = ask = self._ask_for(task)
                if ask.rules.max_per:
                    self._homes[task.framework_id, task.request][task] = agent
            yield

    def close(self, agent: Agent) -> None:
        """Nothing is to land there."""
        self.state.agents.set_drain(agent, agent.drain or _LEAVING)

    def vacate(self, agent: Agent) -> None:
        """Take the agent out, and its tasks off the books."""
        self.close(agent)
        for task in agent.tasks.values():
            self.state.give_back(agent, task.role, task.resources)
        self.state.agents.set_aside(agent, agent.free)  # The placer's shortlists may still hold it.
        self.state.quota.look_afresh()

    def undo(self, agent: Agent, picks: dict[Task, Pick]) -> None:
        state = self.state
        for task, (destination, cut) in picks.items():
            state.give_back(destination, task.role, cut)
            self._move_home(task, agent)
        state.agents.give_back(agent, agent.info.resources)
        for task in agent.tasks.values():
            state.set_aside(agent, task.role, task.resources)
        state.agents.set_drain(agent, None)
        state.quota.look_afresh()
        self._placer = None  # It counts on agents only losing room.

    def place(self, task: Task) -> Pick | None:
        ask = self.asks[task]
        self._placer = self._placer or Placer(self.state, NO_HOLDS)
        placer = Placer(self.state, NO_HOLDS) if ask.rules.max_per else self._placer
        query, search = placer.query(ask)
        for other, home in (
            self._homes[task.framework_id, task.request].items() if query.tally else ()
        ):
            if query.tally and other is not task:
                query.tally.add(home)
        if query.is_barred or not (picked := placer.pick(query, search)):
            return None
        self.state.set_aside(picked.agent, task.role, picked.cut)
        self._move_home(task, picked.agent)
        return picked

    def _move_home(self, task: Task, agent: Agent) -> None:
        if self.asks[task].rules.max_per:
            self._homes[task.framework_id, task.request][task] = agent

    def _ask_for(self, task: Task) -> Ask:
        """Tasks that ask for the same share one ask, and so one scan."""
        job = self._real.jobs.get(task.job_id)
        kind = job.id if job else (task.framework_id, task.request, task.role, task.resources)
        if kind not in self._kinds:
            shape, rules = (job.shape, job.rules) if job else self._wish_of(task)
            hard = Rules(require=rules.require, max_per=rules.max_per, scorer="pack")
            alike = shape, task.role, hard
            self._kinds[kind] = self._kinds.setdefault(alike, Ask(shape, task.role, rules=hard))
        return self._kinds[kind]

    def _wish_of(self, task: Task) -> tuple[Resources, Rules]:
        framework = self._real.frameworks.get(task.framework_id)
        if request := framework and framework.requests.get(task.request):
            return request.shape, request.rules
        rules = task.rules or NO_RULES
        if framework and not task.request:  # One group of the framework's own that admits it now.
            agent = self._real.agents.by_id[task.agent_id]
            for group in framework.seats[task.role].offer_constraints.any_of:
                rules = replace(rules, require=group)
                if all(each.holds_for(agent.attribute(each.attribute)) for each in group):
                    break
        return Resources(dict(task.resources.counts)), rules
