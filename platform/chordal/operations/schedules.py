"""Firing schedules. Any worker may, and several at once: a time has one task id."""

from collections.abc import Iterable

from chordal.concurrency import in_thread
from chordal.config.settings import Settings
from chordal.core.errors import Code, InvalidInput
from chordal.core.permissions import Permissions
from chordal.core.policy import Policy
from chordal.core.schedule import LATE_SECONDS, Schedule, ScheduleStatus
from chordal.core.task import Outcome, State, Task
from chordal.engine import lifecycle, plans
from chordal.engine.stores import Stores
from chordal.ledger import celery_messages
from chordal.ledger.timers import KIND as KIND
from chordal.ledger.timers import Slot

LOOK_SECONDS = 30
"""The longest time between two checks of a schedule. A check also notices its removal."""


async def announce(stores: Stores, schedules: Iterable[Schedule]) -> None:
    """Have some worker look at these, which were just published."""
    for schedule in schedules:
        await stores.due.add(KIND, schedule.name, 0)


async def tend(stores: Stores, policy: Policy, name: str) -> None:
    """Bring a slot into line with the catalog, and fire if its time has come."""
    timetable = stores.ledger.timetable
    seen, now = await timetable.read(name)
    schedule = (await stores.catalog.current()).schedules.get(name)
    if not (schedule and schedule.enabled):
        return await timetable.move(name, seen, None)
    if seen and seen.timing == schedule.key:
        slot = seen.replace(due=schedule.next_to_fire(seen.due, now))
    else:
        slot = Slot(timing=schedule.key, due=schedule.after(now), last=seen.last if seen else None)
    if slot.due <= now:
        slot = slot.replace(
            last=await fire(stores, policy, schedule, slot.due, now), due=schedule.after(slot.due)
        )
    return await timetable.move(name, seen, slot, min(slot.due, now + LOOK_SECONDS))


async def fire(stores: Stores, policy: Policy, schedule: Schedule, due: int, now: float) -> str:
    task_id, request = schedule.task_id(due), schedule.request
    # A worker may have died before moving the slot, so long ago that only the archive knows.
    if await stores.queries.knows(task_id) or (
        now - due > LATE_SECONDS and await _state(stores, task_id)
    ):
        return task_id
    if await stores.is_archived(task_id):  # Redis has come back from an older copy.
        return task_id
    if twin := await plans.open_twin(stores, request):
        return twin
    try:
        task = await lifecycle.prepare(stores, task_id, request)
    except InvalidInput as error:
        if not (await stores.catalog.current()).published:
            raise  # What it names may yet come, and the entry comes up again.
        await _fail(stores, Task(id=task_id, request=request, schedule=schedule.name), error)
        return task_id
    preapproved = (
        schedule.preapproved if "scheduled" in (schedule.autonomy, policy.autonomy) else ()
    )
    task = task.replace(schedule=schedule.name, inherited=Permissions(preapproved=preapproved))
    await lifecycle.submit(stores, task, lifecycle.scope_of(task))
    return task_id


async def _fail(stores: Stores, task: Task, error: InvalidInput) -> None:
    """Record the error as a failed task, since nobody watches a schedule's log."""
    task = task.replace(inherited=Permissions(only=((),)))  # Should we die before it ends.
    await stores.ledger.admit(task, lifecycle.scope_of(task), celery_messages.started(task.id))
    outcome = Outcome(
        state=State.FAILED, error=f"The schedule {task.schedule}: {error}", code=Code.INVALID_INPUT
    )
    await lifecycle.finish(stores, task.id, outcome)


async def _state(stores: Stores, task_id: str | None) -> State | None:
    found = await stores.find(task_id) if task_id else None
    return found.state if found else None


async def statuses(stores: Stores, settings: Settings) -> list[ScheduleStatus]:
    """List the schedules with their next time and last task, soonest first."""
    schedules = (await stores.catalog.current()).schedules
    if not settings.redis_url:  # An embedded stack's workers may not have run since the last edit.
        from chordal.config.project import Project  # YAML is slow to import.

        own = {
            schedule.name: schedule
            for schedule in (await in_thread(Project.load, settings)).schedules
        }
        schedules = await stores.catalog.ready_made() | own
    timetable, found = stores.ledger.timetable, []
    for schedule in schedules.values():
        slot, now = await timetable.read(schedule.name)
        armed = slot and slot.timing == schedule.key
        due = schedule.next_to_fire(slot.due, now) if slot and armed else schedule.after(now)
        last = slot.last if slot else None
        status = ScheduleStatus(
            schedule=schedule,
            next=schedule.local(due) if schedule.enabled else None,
            last_task=last,
            last_state=await _state(stores, last),
        )
        found.append((not schedule.enabled, due, schedule.name, status))
    return [status for *_, status in sorted(found)]
