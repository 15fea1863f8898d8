"""Splits groups by environment and by verl's `data_source`, so that each part gets metrics."""

from collections import defaultdict
from collections.abc import Iterable

from paceline.config.environments import DEFAULT_ENVIRONMENT
from paceline.types import Group

MAX_SOURCES, MAX_SOURCE_LENGTH = 64, 100


def splits(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """Returns each part's groups, by the prefix of its metrics. Only the largest sources count."""
    environments, sources = defaultdict(list), defaultdict(list)
    for group in groups:
        if group.prompt.environment != DEFAULT_ENVIRONMENT:
            environments[f"env/{group.prompt.environment}/"].append(group)
        name = group.prompt.row.get("data_source")
        if isinstance(name, str) and 0 < len(name) <= MAX_SOURCE_LENGTH and name.isprintable():
            sources[f"source/{name}/"].append(group)
    largest = sorted(sources, key=lambda prefix: (-len(sources[prefix]), prefix))[:MAX_SOURCES]
    return dict(sorted((environments | {prefix: sources[prefix] for prefix in largest}).items()))
