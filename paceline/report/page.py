"""Renders one HTML page about a run, of a bounded size, with no script and nothing to fetch."""

import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import timedelta
from pathlib import PurePath
from typing import Any

import jinja2

from paceline.config.schema import GrpoConfig
from paceline.errors import PacelineError, describe, first_line
from paceline.report.charts import Series, line_chart, timeline_chart
from paceline.report.pace import Row, measure, recent_rows
from paceline.report.verdict import diagnose, seconds
from paceline.run_folder import RunFolder, read_jsonl, read_jsonl_backwards

MAX_LAGS, MAX_ENVIRONMENTS, MAX_ROLLOUTS_READ, MAX_CHARACTERS = 17, 12, 256, 1500

_KL, _ERROR = "mismatch/gen_kl_error/lag_", "mismatch/token_mult_prob_error/lag_"
_POLICY = {
    "entropy": "Entropy",
    "clip_fraction": "Clipped fraction",
    "kl": "KL to the reference",
    "teacher/kl": "KL to the teacher",
}
_ENVIRONMENT = re.compile(r"(?:eval/)?env/([^/]+)/")


def render(folder: RunFolder) -> str:
    if not folder.config.is_file():
        cause = "it has no config.yaml" if folder.root.is_dir() else "it is no folder"
        raise PacelineError(f"{folder.root} holds no run: {cause}")
    try:
        values = _template_values(folder)
    except OSError as error:
        raise PacelineError(f"cannot read {error.filename}: {error.strerror}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = describe(error) if isinstance(error, KeyError) else first_line(error)
        raise PacelineError(f"{folder.root} holds no run, or a damaged one: {cause}") from None
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {"seconds": seconds, "clipped": _clipped}
    return jinja.get_template("page.html").render(values)


def _template_values(folder: RunFolder) -> dict[str, Any]:
    if not folder.metrics.exists():
        raise PacelineError(f"{folder.root} holds no run: it has no metrics.jsonl")
    recent = recent_rows(folder)
    settings = recent.settings
    grpo, model = GrpoConfig.model_validate(settings["grpo"]), PurePath(settings["model"]["name"])
    pace = measure(recent, grpo)
    samples = [_samples(read(folder.rollouts)) for read in (read_jsonl, read_jsonl_backwards)]
    return {
        "name": folder.root.resolve().name,
        "model": model.name if model.is_absolute() else str(model),  # The page gets passed on.
        "grpo": grpo,
        "pace": pace,
        "verdict": pace and diagnose(pace, grpo),
        "timeline": timeline_chart(recent.rows),
        "samples": {step: groups for step, groups in samples if groups},
        **_metrics(folder),
    }


def _metrics(folder: RunFolder) -> dict[str, Any]:
    series = {
        "reward/mean": Series("training"),
        "eval/reward": Series("held out"),
        "lag/mean": Series("mean"),
        "lag/max": Series("largest", peak=True),
        "time/step": Series("whole step"),
        "time/exposed_generation": Series("waiting for groups"),
        **{key: Series("mean") for key in _POLICY},
    }
    charts = {title: [key] for key, title in _POLICY.items()}
    step, first, last = 0, Row(), Row()
    sums, counts = defaultdict[str, float](float), Counter[str]()
    for row in read_jsonl(folder.metrics):
        step = row["step"]
        for key, value in row.items():
            if key not in counts and (name := _ENVIRONMENT.match(key)):
                for title, lines in _environment_charts(name[1]).items():
                    if title not in charts and len(charts) < len(_POLICY) + 2 * MAX_ENVIRONMENTS:
                        charts[title] = list(lines)
                        series |= lines
            if value is not None:
                first.setdefault(key, value)
                last[key] = value
                sums[key] += value
                counts[key] += 1
                if key in series:
                    series[key].add(step, value)

    def chart(*keys: str, whole: bool = False) -> dict[str, Any]:
        return line_chart([series[key] for key in keys], step, whole=whole)

    lags = sorted(int(key.removeprefix(_KL)) for key in counts if key.startswith(_KL))
    means = {key: sums[key] / counts[key] for key in counts}
    figures = {
        label: f"{first[key]:.3f} → {last[key]:.3f}" if counts[key] > 1 else f"{last[key]:.3f}"
        for label, key in (("held-out reward", "eval/reward"), ("training reward", "reward/mean"))
        if key in last
    }
    if time := sums["time/step"]:
        figures["tokens a second"] = f"{sums['tokens/completion'] / time:,.0f}"
        figures["in training steps"] = str(timedelta(seconds=round(time)))
    return {
        "step": step,
        "figures": figures,
        "reward": chart("reward/mean", "eval/reward"),
        "lag": chart("lag/mean", "lag/max", whole=True),
        "time": chart("time/step", "time/exposed_generation"),
        "others": {title: chart(*keys) for title, keys in charts.items() if last.keys() & keys},
        "mismatch": [(n, means[f"{_KL}{n}"], means.get(f"{_ERROR}{n}")) for n in lags[:MAX_LAGS]],
    }


def _environment_charts(name: str) -> dict[str, dict[str, Series]]:
    return {
        f"{name}: {title}": {
            f"env/{name}/{trained}": Series("training"),
            f"eval/env/{name}/{held_out}": Series("held out"),
        }
        for title, trained, held_out in [
            ("reward", "reward/mean", "reward"),
            ("tokens a completion", "length", "length"),
        ]
    }


def _samples(rollouts: Iterator[Row]) -> tuple[int, list[Row]]:
    """Returns the first step met, with the best and worst of its two most uneven groups."""
    rows, groups = list(itertools.islice(rollouts, MAX_ROLLOUTS_READ)), defaultdict(list)
    for row in rows:
        if row["step"] == rows[0]["step"]:
            groups[row.get("environment"), row["prompt_id"]].append(row)

    def spread(group: list[Row]) -> float:
        return statistics.pstdev([row["reward"] or 0 for row in group])

    shown = []
    for group in sorted(groups.values(), key=spread, reverse=True)[:2]:
        group.sort(key=lambda row: (row["reward"] is not None, row["reward"] or 0), reverse=True)
        completions = [
            (row["reward"], len(row["tokens"]), row["finish_reason"], row["completion"])
            for row in group[:: max(len(group) - 1, 1)]
        ]
        prompt = _as_text(group[0].get("prompt", ""))
        shown.append({"id": group[0]["prompt_id"], "prompt": prompt, "completions": completions})
    return rows[0]["step"] if rows else 0, shown


def _as_text(prompt: str | list[Row]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)


def _clipped(text: str, limit: int = MAX_CHARACTERS) -> str:
    """Shortens a text in the middle, as the answer is usually last."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [… {len(text) - limit:,} characters …] {text[-limit // 2 :]}"
    return text
