"""Every key and channel in Redis, behind the deployment's prefix.

An attribute is a whole key, or the start of one: `keys.due`, `keys.task + task_id`. Scripts use
the same names: `keys.due`, `keys.task .. id`.
"""

import json

from chordal.core.urls import has_hash_tag

PRIORITIES = ("", "\x06\x163", "\x06\x166", "\x06\x169")
"""What kombu appends to a queue's name for each band of priorities, highest first."""
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Keys:
    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.has_hash_tag = has_hash_tag(prefix)
        own = f"{prefix}chordal:"

        # Celery's, as kombu and the result backend build them from `global_keyprefix`.
        backend = prefix if prefix.endswith((":", "_", "-", ".")) or not prefix else f"{prefix}_"
        self.queue = prefix
        """+ QUEUE: list of messages. Records and due entries name a queue without the prefix."""
        self.result = f"{backend}celery-task-meta-"
        """+ TASK: string, and the channel on which it is announced."""
        self.group = f"{backend}celery-taskset-meta-"
        """+ GROUP: what Celery keeps of a user's group or chord."""

        # Tasks.
        self.task = f"{own}task:"
        """+ TASK: hash. Its fields are listed in lua/prelude.lua."""
        self.journal = f"{own}journal:"
        """+ TASK: list, with [time, event, ...] for each transition."""
        self.events = f"{own}events:"
        """+ TASK: channel for streamed pieces, and for word that the journal has grown."""
        self.done = f"{own}done:"
        """+ TASK: string, a tombstone against redelivery. It expires."""
        self.revoked = f"{own}revoked:"
        """+ TASK: string, who cancelled a task before its admission. It expires."""
        self.bonds = f"{own}bond:"
        """The prefix of the lists that `bond` names."""
        self.live = f"{own}live"
        """Sorted set of unarchived tasks, by admission time."""
        self.live_of = f"{own}live:"
        """+ TENANT: the same, of one tenant."""
        self.outbox = f"{own}outbox"
        """Sorted set of finished tasks, by when to try archiving them."""
        self.unarchivable = f"{own}unarchivable"
        """Set of those that keep failing, and are tried seldom."""
        self.due = f"{own}due"
        """Sorted set of KIND|..., by time: everything that happens later."""
        self.timetable = f"{own}timetable"
        """Hash of each schedule's next time."""

        # Holds.
        self.holds = f"{own}holds"
        """Hash of the holds of unarchived tasks."""
        self.decisions = f"{own}decisions"
        """Hash of their decisions."""
        self.open = f"{own}open"
        """Sorted set of open holds, by age."""
        self.open_of = f"{own}open:"
        """+ TENANT: the same, of one tenant."""

        # Workers.
        self.running = f"{own}running:"
        """+ QUEUE: set of the steps that its workers are running."""
        self.retried = f"{own}retried:"
        """+ WORKER: sorted set of the steps that it runs after a loss, by their losses."""
        self.taken = f"{own}taken:"
        """+ QUEUE|WORKER: list of the messages that it has taken and not acknowledged."""
        self.worker = f"{own}worker:"
        """+ WORKER: string, its lease, which names its queues. It expires."""
        self.workers = f"{own}workers"
        """Sorted set of workers."""
        self.heartbeat = f"{own}heartbeat"
        """String, which says that some worker has renewed lately. It expires."""
        self.grace = f"{own}grace"
        """String. While it lasts, after an outage, no lease is judged."""

        # Tenants, and their turns; see lua/take.lua.
        self.tenants = f"{own}tenants"
        """Hash of the project file's settings: `globs`, and name:TENANT."""
        self.overrides = f"{own}overrides"
        """Hash of the settings made at run time, by tenant."""
        self.backlog = f"{own}backlog:"
        """+ QUEUE: hash, by id, of the messages that wait for their turn."""
        self.unsorted = f"{own}unsorted:"
        """+ QUEUE: sorted set of the ids of those whose tenant is not known yet."""
        self.lane = f"{own}lane:"
        """+ QUEUE|TENANT or LINE|TENANT: sorted set of one tenant's entries there."""
        self.unfinished = f"{own}unfinished"
        """Hash of how many unfinished tasks there are, by PRIORITY|TENANT."""
        self.turns = f"{own}turns:"
        """+ QUEUE or LINE: sorted set of the tenants that have a lane, by whose turn is next."""
        self.places = f"{own}places:"
        """+ TENANT: set of its running steps, if their number is limited."""
        self.queued = f"{own}queued:"
        """+ TENANT: set of its tasks that have yet to finish their first turn."""
        self.unadmitted = f"{own}unadmitted:"
        """+ TENANT: set of the ids of its submissions in the backlog."""

        # What steps wait for.
        self.line = f"{own}line:"
        """+ LINE: sorted set of the queued steps that are set aside until it is released."""
        self.account = f"{own}account:"
        """+ NAME: hash of what is spent and reserved; see lua/reserve.lua."""
        self.gate = f"{own}gate:"
        """+ PART:NAME: a rate limiter; see lua/gate.lua."""
        self.gates = f"{own}gates"
        """Set of the models for which turns have waited."""
        self.outages = f"{own}outages"
        """Hash of the models whose requests fail; see lua/outage.lua."""
        self.answered = f"{own}answered"
        """Set of the model servers that have ever replied."""
        self.pauses = f"{own}paused"
        """Hash of pauses, by capability:NAME or agent:NAME."""
        self.paused = f"{own}paused:"
        """+ PAUSE: sorted set of the queued steps that it has set aside, which have no message."""

        # Notices. A mailbox is a queue; see `mailbox`.
        self.digest = f"{own}digest:"
        """+ RECEIVER: hash of what its next digest will count and list."""
        self.told = f"{own}told:"
        """+ NOTICE: string, which says that it was posted. It expires."""
        self.memo = f"{own}memo:"
        """+ NAME: hash that a sender remembers. It expires."""
        self.followers = f"{own}followers"
        """Hash, by task, of the mailboxes and addresses that hear of it."""

        # The catalog and the index.
        self.catalog = f"{own}catalog"
        """Hash of what each source offers, and a `version`."""
        self.definitions = f"{own}definitions"
        """Hash of capabilities' definitions, by their hash."""
        self.vector = f"{own}vector:"
        """+ MODEL:TEXT, as hashes: string, an embedding; empty while it is made. It expires."""
        self.following = f"{own}following:"
        """+ COLLECTION: string, the lease of the process that updates it. It expires."""

        # Plug-ins.
        self.plugin = f"{own}plugin:"
        """+ NAME:KEY: a plug-in's own keys."""
        self.plugin_task = own
        """+ NAME:TASK: a plug-in's key that is erased with the task."""
        self.states = f"{own}states"
        """Set of those names."""
        self.erasures = f"{own}erasures"
        """Sorted set of tenant ids, by when they were last forgotten."""
        self.erased_by = f"{own}erased-by:"
        """+ TENANT:TIME: set of the workers that have carried an erasure out. It expires."""

        # The server; see failover.py.
        self.format = f"{own}format"
        """String, the version of these keys."""
        self.archive = f"{own}archive"
        """String, the identity of the archive whose ledger this is."""
        self.pulse = f"{own}pulse"
        """Hash of `server`, `watermark`, `rollback` and `repaired`."""
        self.restored = f"{own}restored"
        """String, when a backup was put in place, if an operator has said so."""
        self.suspects = f"{own}suspects"
        """Set of the workflows that may have run further before a rollback. It expires."""
        self.replicated = f"{own}replicated"
        """Channel that nobody hears. With a hash tag it is a string, which expires."""
        self.slot = f"{own}slot"
        """Never set. A cluster routes scripts by it, and since it is missing, refuses them whole
        while the slot moves. With a key that exists, one would stop half-way."""

    def bond(self, tenant: str | None, bond: str, value: str, user: str | None = None) -> str:
        """List of the unarchived tasks that have this value for a correlation key, such as one
        conversation's. In Redis and in the scripts, such a list is called a bond."""
        # Each user has their own conversations and keys, but a plan's key is the tenant's.
        whose = [user] if user and bond != "plan_key" else []
        return self.bonds + _compact_json([tenant, bond, value, *whose])

    def bands(self, queue: str) -> list[str]:
        """A queue's lists, highest priority first."""
        return [self.queue + queue + priority for priority in PRIORITIES]

    def taken_by(self, queue: str, worker: str) -> str:
        return f"{self.taken}{queue}|{worker}"


def mailbox(name: str) -> str:
    """The queue of the notices to deliver. One that is being tried is in the due set."""
    return f"chordal:mailbox:{name}"
