"""Metrics as plotly figures."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any

from swiftrl.runs.monitoring.key_metrics import key_metric_names, metric_names, series
from swiftrl.runs.report.run_view import RunView
from swiftrl.runs.report.seeds import SeedGroup, seed_groups

MAX_POINTS = 1000
SMOOTH_FROM = 30
_SECTIONS = {
    "Evaluation": ("eval/*",),
    "Sets": ("sets/*",),
    "Learning": (
        "reward/*", "*accuracy", "loss", "papo/*", "vppo/*", "rewards/*", "score/*", "value/*", "nll", "*_loss",
        "distill/*",
    ),
    "Responses": ("entropy", "kl/*", "response/*", "groups/*", "rollout/*", "logps/*", "logits/*"),
    "Episodes": ("episode/*", "tools/*"),
    "Speed and memory": ("time/*", "tokens_per_second", "throughput/*", "memory/*"),
}  # fmt: skip
_KEY_METRICS = (
    "papo/perception_kl", "vppo/perception_kl", "rewards/margin", "token_accuracy", "tools/calls", "entropy",
    "response/length", "kl/ref", "grad_norm",
)  # fmt: skip
_OVERVIEW_CHARTS = 8
_ORDER = ("Overview", "Evaluation", "Learning", "Sets", "Responses", "Episodes", "Optimisation", "Speed and memory")
_MEANINGS = {
    "reward/mean": "Weighted sum of the rewards",
    "accuracy": "Share of pairs in the right order",
    "first_two_accuracy": "Accuracy on responses 0 and 1",
    "papo/perception_kl": "How much responses depend on the image",
    "vppo/perception_kl": "How much responses depend on the image",
    "distill/divergence": "Distance from the teacher, a token",
    "papo/clamped_fraction": "Share of tokens above kl_max",
    "entropy": "How varied the next token is, in nats",
    "kl/ref": "Distance from the reference model",
    "clip_fraction": "Share of tokens whose ratio was clipped",
    "response/length": "Tokens a response",
    "response/truncated": "Share of responses that were cut off",
    "token_accuracy": "Share of tokens that were the likeliest",
    "episode/turns": "The model's turns an episode",
    "episode/observation_tokens": "Tokens an episode that the model only read",
    "tools/calls": "Calls an episode",
    "tools/errors": "Failures an episode",
    "tools/unknown": "Calls an episode of tools that do not exist",
    "groups/zero_variance": "Share of groups with equal rewards",
    "rollout/logprob_gap": "Sampler against trainer; near 0 without staleness",
    "rollout/staleness": "Steps between sampling and training",
    "rewards/margin": "Chosen less rejected",
    "value/explained_variance": "1 is a perfect critic",
    "grad_norm": "Before clipping",
    "lr": "Learning rate",
    "sets/*/prompts": "This set's prompts in a step",
    "time/*": "Seconds",
    "throughput/mfu": "Share of the devices' peak rate in the updates",
    "ece@*": "Calibration gap, weighted by bin size",
    "ace@*": "Calibration gap, mean over bins",
    "avg@*": "Mean over a prompt's samples",
    "pass@*": "Share of prompts with a right sample",
    "updates/skipped": "Updates that were not finite",
    "mce@*": "Calibration gap of the worst bin",
}


@dataclass(frozen=True)
class Chart:
    title: str
    meaning: str
    figure: dict[str, Any]


def chart_sections(runs: Sequence[RunView]) -> dict[str, list[Chart]]:
    sections: dict[str, list[Chart]] = {title: [] for title in _ORDER}
    groups = seed_groups(runs)
    runs = [run for group in groups for run in group.runs]
    names = metric_names([line for run in runs for line in run.metrics])
    if any(run.reliability for run in runs):
        sections["Overview"].append(_reliability(runs))
    key = key_metric_names(names, "eval/") + key_metric_names(names) + [n for n in _KEY_METRICS if n in names]
    overview = key[: _OVERVIEW_CHARTS - len(sections["Overview"])]
    step_axis = {"dtick": 1} if max(run.steps for run in runs) < 8 else {}
    for name in dict.fromkeys([*key, *names]):
        section = next((title for title, patterns in _SECTIONS.items() if _matches(name, *patterns)), "Optimisation")
        meaning = next((text for like, text in _MEANINGS.items() if _matches(name.removeprefix("eval/"), like)), "")
        traces = [trace for group in groups for trace in _group_curve(group, name)]
        layout = _layout(step_axis, _value_axis([y for run in runs for y in run.values(name)]))
        figure = {"data": traces, "layout": layout | {"hovermode": "x unified"}}
        sections["Overview" if name in overview else section].append(Chart(name, meaning, figure))
    return {title: charts for title, charts in sections.items() if charts}


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _trace(run: RunView | SeedGroup, x: Sequence[float], y: Sequence[float], **style: Any) -> dict[str, Any]:
    # plotly reads a few HTML tags in names.
    return {"x": x, "y": y, "name": html.escape(run.name, quote=False), "line": {"color": run.colour}} | style


def _group_curve(group: SeedGroup, name: str) -> list[dict[str, Any]]:
    """The mean in a band from the least to the greatest. Past the steps that all have, each run has a thin line."""
    if len(group.runs) == 1:
        return _curve(group.runs[0], name)
    points = group.curve(name)
    steps, traces = list(points), []
    if stretches := _stretches(steps):
        x = [stretch[-1] for stretch in stretches]
        low = [min(points[step].low for step in stretch) for stretch in stretches]
        high = [max(points[step].high for step in stretch) for stretch in stretches]
        means = [fmean(points[step].mean for step in stretch) for stretch in stretches]
        edge = {"mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
        hover = "%{y:.4~g} (%{customdata[0]:.4~g} to %{customdata[1]:.4~g})"
        mode, ranges = "lines+markers" if len(x) < SMOOTH_FROM else "lines", list(zip(low, high, strict=True))
        traces += [
            _trace(group, x, low, **edge),
            _trace(group, x, high, **edge, fill="tonexty", fillcolor=f"{group.colour}30"),
            _trace(group, x, means, mode=mode, customdata=ranges, hovertemplate=hover),
        ]
    for run in group.runs:
        own = series(run.metrics, name)
        if later := [step for step in own if step > max(steps, default=-1)]:
            x = steps[-1:] + [stretch[-1] for stretch in _stretches(later)]
            thin = {"color": run.colour, "width": 1, "dash": "dot"}
            traces.append(_trace(run, x, [own[step] for step in x], mode="lines" if steps else "markers", line=thin))
    return traces


def _stretches(steps: Sequence[int]) -> list[Sequence[int]]:
    stride = 1 + max(len(steps) - 1, 0) // MAX_POINTS
    return [steps[start : start + stride] for start in range(0, len(steps), stride)]


def _curve(run: RunView, name: str) -> list[dict[str, Any]]:
    points = series(run.metrics, name)
    if not points:
        return []
    x, y = list(points), list(points.values())
    if len(x) < SMOOTH_FROM or name == "lr" or name.startswith("eval/"):
        stride = 1 + (len(x) - 1) // MAX_POINTS
        return [_trace(run, x[::stride], y[::stride], mode="lines+markers" if len(x) < SMOOTH_FROM else "lines")]
    # Of each stretch of a long run, the faint line keeps the extremes, so that a spike stays visible.
    stride, reach = 1 + (len(x) - 1) // MAX_POINTS, max(2, len(x) // 40)
    stretches = [range(start, min(start + stride, len(x))) for start in range(0, len(x), stride)]
    kept = sorted({pick(stretch, key=y.__getitem__) for stretch in stretches for pick in (min, max)})
    centres = [stretch[-1] for stretch in stretches]
    means = [fmean(y[max(0, i - reach) : i + reach + 1]) for i in centres]
    faint = {"color": run.colour, "width": 1}
    return [
        _trace(run, [x[i] for i in kept], [y[i] for i in kept], mode="lines", opacity=0.35, line=faint),
        _trace(run, [x[i] for i in centres], means, mode="lines", hoverinfo="skip"),
    ]


def _reliability(runs: Sequence[RunView]) -> Chart:
    guide = {"color": "#64748b", "dash": "dash", "width": 1}
    traces: list[dict[str, Any]] = [{"x": [0, 1], "y": [0, 1], "mode": "lines", "line": guide, "hoverinfo": "skip"}]
    for run in runs:
        if bins := [one for one in run.reliability or [] if one["count"]]:
            counts = [one["count"] for one in bins]
            traces.append(
                _trace(
                    run,
                    [one["probability"] for one in bins],
                    [one["label"] for one in bins],
                    mode="lines+markers",
                    marker={"size": [5 + 9 * (count / max(counts)) ** 0.5 for count in counts]},
                    customdata=counts,
                    hovertemplate="predicted %{x:.2f}, observed %{y:.2f}, %{customdata} pairs",
                )
            )
    unit = {"range": [-0.03, 1.03], "dtick": 0.25}
    layout = _layout(unit | {"title": {"text": "predicted"}}, unit | {"title": {"text": "observed"}})
    return Chart("Reliability", "Calibrated scores lie on the diagonal", {"data": traces, "layout": layout})


def _value_axis(values: Sequence[float]) -> dict[str, Any]:
    low, high = min(values), max(values)
    axis: dict[str, Any] = {"exponentformat": "e" if max(-low, high) < 1 else "B"}
    if low == high:  # plotly would span a unit each way, and draw a rate of 1e-6 as 0
        axis["range"] = sorted((0, 2 * high)) if high else [-0.05, 1]
    return axis


def _layout(x: dict[str, Any], y: dict[str, Any]) -> dict[str, Any]:
    axis = {"gridcolor": "rgba(148,163,184,0.22)", "zeroline": False, "automargin": True}
    return {
        "xaxis": axis | {"exponentformat": "none"} | x,
        "yaxis": axis | {"hoverformat": ".4~g"} | y,
        "margin": {"l": 40, "r": 8, "t": 8, "b": 24},
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": "#64748b"},
        "showlegend": False,
    }
