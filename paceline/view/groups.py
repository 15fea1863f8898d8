"""Answers the page's two questions about rollouts: which groups match, and what is in one."""

import re
from sqlite3 import Row
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat

from paceline.errors import PacelineError
from paceline.report.charts import Series
from paceline.view.curves import chart
from paceline.view.index import Index, searchable
from paceline.view.rollouts import Number, Rollout, as_text, parse, skim, turns

PAGE_SIZE, EXCERPT_CHARACTERS = 50, 160

_KEY = "step", "environment", "prompt_id", "epoch"
_MEAN = "round(total / scored, 9)"  # Null if none is scored.
_CONDITIONS = {
    "first": "step >= :first",
    "last": "step <= :last",
    "environment": "environment = :environment",
    "prompt_id": "prompt_id = :prompt_id",
    "low": f"{_MEAN} >= :low",
    "high": f"{_MEAN} <= :high",
    "search": """EXISTS (
        SELECT 1 FROM texts
        WHERE texts.start >= groups.start AND texts.start < groups.stop
            AND contains(text, :search)
    )""",
}
_ORDERS = {
    "newest": "step DESC",
    "oldest": "step",
    "highest": f"{_MEAN} DESC, step DESC",
    "lowest": f"scored = 0, {_MEAN}, step DESC",
    "spread": "round(squares / scored - total * total / scored / scored, 9) DESC, step DESC",
}


class Query(BaseModel, extra="forbid"):
    """Chooses a page of groups. `low` and `high` bound a group's mean reward."""

    first: Number | None = None
    last: Number | None = None
    environment: str | None = None
    prompt_id: Number | None = None
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None
    search: Annotated[str, Field(max_length=1000)] = ""
    order: Literal["newest", "oldest", "highest", "lowest", "spread"] = "newest"
    page: Annotated[int, Field(ge=1, le=10**9)] = 1


class GroupKey(BaseModel, extra="forbid"):
    step: Number
    environment: str
    prompt_id: Number
    epoch: Number


def find_groups(index: Index, query: Query) -> dict[str, Any]:
    """Answers from what is indexed, after reading the block where the page most likely begins."""
    index.refresh()
    if index.progress < 1:
        index.focus = _start_of_page(index, query)
        index.advance()
    values = query.model_dump(exclude_defaults=True)
    where = " AND ".join(["1", *(text for name, text in _CONDITIONS.items() if name in values)])
    values["search"] = searchable(query.search)

    def select(columns: str, rest: str = "") -> list[Row]:
        return list(index.select(f"SELECT {columns} FROM groups WHERE {where} {rest}", values))

    skipped = (query.page - 1) * PAGE_SIZE
    rows = select(
        f"*, {_MEAN} AS mean",
        f"ORDER BY {_ORDERS[query.order]}, start LIMIT {PAGE_SIZE + 1} OFFSET {skipped}",
    )
    trend = Series("this prompt's mean reward")
    if query.prompt_id is not None:
        for step, mean in select(f"step, {_MEAN}", f"AND {_MEAN} IS NOT NULL ORDER BY step"):
            trend.add(step, mean)
    return {
        "groups": [_summary(index, row, query.search) for row in rows[:PAGE_SIZE]],
        "skipped": skipped,
        "has_more": len(rows) > PAGE_SIZE,
        "total": None if query.search else select("count(*)")[0][0],  # It would read all the text.
        "trend": chart([trend]),
        "environments": sorted(index.environments),
        "progress": index.progress,
        "damaged_lines": index.damaged_lines,
    }


def read_group(index: Index, key: GroupKey) -> dict[str, Any]:
    index.refresh()
    index.read_step(key.step)
    where = " AND ".join(f"{name} = :{name}" for name in _KEY)
    rows = list(index.select(f"SELECT * FROM groups WHERE {where}", key.model_dump()))
    if not (rollouts := _rollouts(index, rows[0], parse) if rows else []):
        raise PacelineError(f"step {key.step} has no such group: a resume may have replaced it")
    return key.model_dump() | {
        "prompt": turns(rollouts[0].prompt),
        "answer": as_text(rollouts[0].answer),
        "rollouts": list(map(_details, rollouts)),
    }


def _start_of_page(index: Index, query: Query) -> int:
    if query.order == "oldest":
        return index.records.offset_of(query.first or 0)
    return index.records.size if query.last is None else index.records.offset_of(query.last + 1)


def _rollouts(index: Index, group: Row, read: Any) -> list[Rollout]:
    rollouts = (read(line) for _, line in index.records.lines(group["start"], group["stop"]))
    return [one for one in rollouts if one and all(getattr(one, k) == group[k] for k in _KEY)]


def _summary(index: Index, group: Row, search: str) -> dict[str, Any]:
    rollouts = _rollouts(index, group, skim)
    asked = [turn for one in rollouts[:1] for turn in turns(one.prompt)]
    question = [turn for turn in asked if turn["role"] == "user"] or asked
    texts = [text for one in rollouts for text in one.said() + one.asked() * bool(search)]
    return {name: group[name] for name in (*_KEY, "mean")} | {
        "rewards": [one.reward for one in rollouts],
        "prompt": _excerpt([turn["text"] for turn in question[-1:]], ""),
        "excerpt": _excerpt(texts, search),
    }


def _excerpt(texts: list[str], search: str) -> str:
    """Returns the surroundings of the first match. With no search, the first text's start."""
    pattern = re.compile(re.escape(search), re.IGNORECASE)
    if not (match := next(filter(None, map(pattern.search, texts)), None)):
        return ""
    start = max(match.start() - EXCERPT_CHARACTERS // 8, 0)
    return "…" * bool(start) + match.string[start : match.end() + EXCERPT_CHARACTERS]


def _details(rollout: Rollout) -> dict[str, Any]:
    shown = {"completion", "reward", "rewards", "advantage", "extra", "finish_reason"}
    versions = rollout.versions or []
    return {name: getattr(rollout, name) for name in shown} | {
        "messages": turns(rollout.messages or []),
        "tokens": len(versions),
        "lag": rollout.step - 1 - min(versions) if versions and rollout.step else None,
    }
