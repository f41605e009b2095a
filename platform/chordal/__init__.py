"""Chordal's public names. Each loads on first use, so that importing the package stays quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chordal.adapters import wrap as wrap
    from chordal.batch.job import run_batch as run_batch
    from chordal.client import AsyncClient as AsyncClient
    from chordal.client import Client as Client
    from chordal.config.celery_app import celery_settings as celery_settings
    from chordal.config.project import Project as Project
    from chordal.config.settings import Settings as Settings
    from chordal.core.agent import Agent as Agent
    from chordal.core.blast_radius import Radius as Radius
    from chordal.core.call import Answer as Answer
    from chordal.core.call import Call as Call
    from chordal.core.call import Later as Later
    from chordal.core.call import Question as Question
    from chordal.core.call import Result as Result
    from chordal.core.call import Signal as Signal
    from chordal.core.capability import Capability as Capability
    from chordal.core.capability import Coverage as Coverage
    from chordal.core.capability import Definition as Definition
    from chordal.core.capability import Effect as Effect
    from chordal.core.capability import Footprint as Footprint
    from chordal.core.code_agent import AgentTurn as AgentTurn
    from chordal.core.code_agent import agent as agent
    from chordal.core.conditions import condition as condition
    from chordal.core.decorator import capability as capability
    from chordal.core.document import Document as Document
    from chordal.core.errors import CallDenied as CallDenied
    from chordal.core.errors import CallError as CallError
    from chordal.core.errors import CallFailed as CallFailed
    from chordal.core.errors import ChordalError as ChordalError
    from chordal.core.errors import Code as Code
    from chordal.core.errors import Conflict as Conflict
    from chordal.core.errors import Interrupted as Interrupted
    from chordal.core.errors import InvalidInput as InvalidInput
    from chordal.core.errors import NotFound as NotFound
    from chordal.core.errors import QueueFull as QueueFull
    from chordal.core.errors import TaskCancelled as TaskCancelled
    from chordal.core.errors import TaskFailed as TaskFailed
    from chordal.core.errors import Unavailable as Unavailable
    from chordal.core.errors import unknown as unknown
    from chordal.core.files import File as File
    from chordal.core.hold import Decision as Decision
    from chordal.core.hold import Hold as Hold
    from chordal.core.hook import Hook as Hook
    from chordal.core.hook import Turn as Turn
    from chordal.core.journal import Event as Event
    from chordal.core.journal import EventLike as EventLike
    from chordal.core.model import Reply as Reply
    from chordal.core.notice import Follow as Follow
    from chordal.core.plan import DryRun as DryRun
    from chordal.core.plan import Plan as Plan
    from chordal.core.plan import PlannedCall as PlannedCall
    from chordal.core.record import Record as Record
    from chordal.core.schedule import Schedule as Schedule
    from chordal.core.schemas import schema_of as schema_of
    from chordal.core.task import Outcome as Outcome
    from chordal.core.task import Scope as Scope
    from chordal.core.task import Subtask as Subtask
    from chordal.core.tenants import Erasure as Erasure
    from chordal.core.tenants import tenant_id as tenant_id
    from chordal.core.urls import connection_url as connection_url
    from chordal.evaluation.replay import replay as replay
    from chordal.evaluation.run import evaluate as evaluate
    from chordal.interfaces import cli as cli
    from chordal.manual import Manual as Manual
    from chordal.plugin import Setup as Setup

_MODULES = {
    "adapters": "wrap",
    "batch.job": "run_batch",
    "client": "AsyncClient Client",
    "core.document": "Document",
    "config.celery_app": "celery_settings",
    "config.project": "Project",
    "config.settings": "Settings",
    "core.agent": "Agent",
    "core.blast_radius": "Radius",
    "core.call": "Answer Call Later Question Result Signal",
    "core.capability": "Capability Coverage Definition Effect Footprint",
    "core.code_agent": "AgentTurn agent",
    "core.conditions": "condition",
    "core.decorator": "capability",
    "core.errors": "CallDenied CallError CallFailed ChordalError Code Conflict Interrupted "
    "InvalidInput NotFound QueueFull TaskCancelled TaskFailed Unavailable unknown",
    "core.files": "File",
    "core.hold": "Decision Hold",
    "core.hook": "Hook Turn",
    "core.journal": "Event EventLike",
    "core.model": "Reply",
    "core.notice": "Follow",
    "core.plan": "DryRun Plan PlannedCall",
    "core.record": "Record",
    "core.schedule": "Schedule",
    "core.schemas": "schema_of",
    "core.task": "Outcome Scope Subtask",
    "core.tenants": "Erasure tenant_id",
    "core.urls": "connection_url",
    "evaluation.replay": "replay",
    "evaluation.run": "evaluate",
    "manual": "Manual",
    "plugin": "Setup",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name == "cli":
        return import_module("chordal.interfaces.cli")
    if name not in _HOMES:
        raise AttributeError(f"module 'chordal' has no attribute {name!r}")
    return getattr(import_module(f"chordal.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "cli"])
