"""Checks that the policy's restrictions name capabilities: a misspelt one protects nothing."""

import logging
from collections.abc import Collection

from chordal.core.errors import InvalidInput
from chordal.core.policy import Policy
from chordal.project import Project

logger = logging.getLogger(__name__)


def check(project: Project, names: Collection[str]) -> None:
    policies: dict[tuple[str, ...], Policy] = {("policy",): project.config.policy}
    policies |= {
        ("agents", agent.name, "policy"): agent.policy.alone
        for agent in project.agents
        if agent.policy
    }
    for keys, policy in policies.items():
        for section, key, glob, meant in policy.unmatched(names):
            problem = f"{project.where(*keys, section, key)}: {glob!r} matches no capability"
            if meant:
                raise InvalidInput(
                    f"{problem}. Did you mean {meant!r}? If it is yet to come, write '{glob}*'."
                )
            logger.warning("%s, so this `%s` entry has no effect yet.", problem, section)
