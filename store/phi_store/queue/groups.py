"""Layer groups: the tasks of one sweep that a worker trains together.

A group is the set of unfinished tasks with the same `worker` and `lease_until`. Both columns are
only written for a whole group, and are kept after its lease ends, so an interrupted group is leased
again with the same members. That matters because floating-point rounding depends on the membership.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from phi_common.resources import JOB_KINDS
from phi_store.db.engine import get_database_time
from phi_store.db.tables import ACTIVE_STATUSES, Job, Task
from phi_store.queue.kinds import get_planner
from phi_store.repositories import workers


def get_members(task: Task) -> list[Task]:
    """Return the unfinished tasks in the group of `task`, by layer. `task.worker` must be set."""
    members = [
        sibling
        for sibling in task.job.tasks
        if sibling.status in ACTIVE_STATUSES
        and (sibling.worker, sibling.lease_until) == (task.worker, task.lease_until)
    ]
    return sorted(members, key=lambda member: member.layer or 0)


def assign_members(members: Sequence[Task], worker: str, lease_until: float) -> None:
    """Make `members` one group of `worker`, whose lease expires at `lease_until`."""
    used_expiry_times = {task.lease_until for task in members[0].job.tasks}
    while lease_until in used_expiry_times:  # Two transactions can read the same clock value.
        lease_until = math.nextafter(lease_until, math.inf)
    for task in members:
        task.worker, task.lease_until = worker, lease_until


def _compute_fair_cost(session: Session, job: Job, worker: str, queued_cost: int) -> float:
    """Return the share of `queued_cost` with which the job's workers would finish together."""
    peers = [peer for peer in workers.list_live_workers(session) if peer.name != worker]
    idle_count = 1 + sum(peer.job is None for peer in peers)
    busy_workers = {peer.name for peer in peers if peer.job == job.id}
    leased_tasks = [
        task for task in job.tasks if task.status in ACTIVE_STATUSES and task.worker in busy_workers
    ]
    costs = get_planner(job).estimate_costs(leased_tasks)
    leased_cost = sum(
        cost * (1 - task.progress) for cost, task in zip(costs, leased_tasks, strict=True)
    )
    cost_per_idle_worker = queued_cost / idle_count
    cost_per_worker = (queued_cost + leased_cost) / (idle_count + len(busy_workers))
    return min(cost_per_idle_worker, cost_per_worker)


def select_candidates(session: Session, due_tasks: Sequence[Task], worker: str) -> list[Task]:
    """Return the tasks that `worker` may train together, by layer.

    `due_tasks` are the claimable tasks of one locked job, at least one. The result is the previous
    group of the lowest layer if it had one. Otherwise it is the lowest layers, up to the first
    that completes the worker's fair share of the cost.
    """
    sorted_tasks = sorted(due_tasks, key=lambda task: task.layer or 0)
    first_task = sorted_tasks[0]
    if first_task.layer is None:
        return [first_task]
    if first_task.worker is not None:
        return get_members(first_task)
    ungrouped_tasks = [task for task in sorted_tasks if task.worker is None]
    costs = get_planner(first_task.job).estimate_costs(ungrouped_tasks)
    fair_cost = _compute_fair_cost(session, first_task.job, worker, sum(costs))
    candidate_count = 1 + sum(cumulative_cost < fair_cost for cumulative_cost in accumulate(costs))
    return ungrouped_tasks[:candidate_count]


def _has_due_high_priority_task(session: Session) -> bool:
    high_priority_kinds = [kind.name for kind in JOB_KINDS.values() if kind.high_priority]
    task_id = session.scalar(
        select(Task.id)
        .join(Job)
        .where(
            Job.kind.in_(high_priority_kinds),
            Task.status == "queued",
            Task.not_before <= get_database_time(session),
        )
        .limit(1)
    )
    return task_id is not None


def should_yield(session: Session, worker: str) -> bool:
    """Return whether `worker` must interrupt its group of several layers for a high-priority job.

    It is true for at most one worker, and only if such a job is due and no worker is idle.
    """
    if not _has_due_high_priority_task(session):
        return False
    if any(peer.job is None for peer in workers.list_live_workers(session)):
        return False
    preempted_worker = session.scalar(
        select(Task.worker)
        .where(Task.status == "running")
        .group_by(Task.worker)
        .having(func.count() > 1)
        .order_by(func.count(), Task.worker)  # The smallest group has the cheapest checkpoint.
        .limit(1)
    )
    return worker == preempted_worker
