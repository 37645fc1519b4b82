"""Results as a picture: a panel for each case, with a bar for a loss or a point for a head."""

import itertools
import math
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from refimpl.bench.results import (
    COPY,
    LAYERS,
    OURS,
    PARALLEL_PEERS,
    PEERS,
    PRODUCTS,
    RUNG,
    Measurement,
    Results,
    is_peer,
    title,
)
from refimpl.bench.targets import PASSES
from refimpl.text import printable

_BLUE, _DARK, _LIGHT = "#1f6feb", "#6e7781", "#c2c8cf"


def draw(results: Results, path: Path) -> None:
    """Save the race through autograd or, if there was none, the operators beside the copy.

    If any case has a peer, those that have none are left out.
    """
    cases = results.by_case()
    raced = {case: found for case, found in cases.items() if OURS in found}
    raced = {case: found for case, found in raced.items() if any(map(is_peer, found))} or raced
    rungs = dict.fromkeys(m.subject for m in results.measurements if m.subject.startswith(RUNG))
    panels, subjects = (raced, (OURS, *PEERS)) if raced else (cases, (COPY, *rungs, *PASSES))
    libraries = dict.fromkeys(
        _library(name) for found in panels.values() for name in found if name != PRODUCTS
    )
    markers = dict(zip(libraries, itertools.cycle("osD^vP*X"), strict=False))
    height = 3.2 if any(PRODUCTS in found for found in panels.values()) else 2.0
    across = 1 if len(panels) < 2 else 2
    down = max(1, math.ceil(len(panels) / across))
    # Names from the results are text, whatever dollar signs they hold.
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(1.6 + 4.2 * across, 0.7 + height * down), layout="constrained")
        for at, (case, found) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, at)
            axes.set_title(printable(str(case)), loc="left", fontweight="bold", fontsize=9)
            if PRODUCTS in found:
                _frontier(axes, found, markers)
            elif case.op == LAYERS:
                _bars(axes, [*found.values()])
            else:
                _bars(axes, [found[name] for name in subjects if name in found])
        marks = [axes.get_legend_handles_labels() for axes in figure.axes]
        if legend := {name: mark for each in marks for mark, name in zip(*each, strict=True)}:
            figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
        what = "Forward and backward through autograd" if raced else "The operators"
        where = printable(results.machine.get("GPU") or results.machine.get("CPU", ""))
        figure.suptitle(f"{what}: wall time in ms, on one rank\n{where}")
        if any(peer in found for found in raced.values() for peer in PARALLEL_PEERS):
            figure.supxlabel("Dark grey: vocabulary-parallel. Light grey: one device.", fontsize=9)
        figure.savefig(path, dpi=130)


def _bars(axes: Axes, measurements: list[Measurement]) -> None:
    times = [1e3 * found.wall_seconds for found in measurements]
    bars = axes.barh(
        [printable(PEERS.get(found.subject, found.subject), 60) for found in measurements],
        times,
        color=[_colour(found.subject) for found in measurements],
    )
    axes.bar_label(bars, [f"{time:.{2 if time < 100 else 0}f}" for time in times], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _frontier(axes: Axes, found: dict[str, Measurement], markers: dict[str, str]) -> None:
    """Plot time against memory, with a series for the settings of each library."""
    series: dict[str, list[Measurement]] = {}
    for name, it in found.items():
        if name != PRODUCTS:
            series.setdefault(_library(name), []).append(it)
    for name, settings in series.items():
        memory = [max(it.peak_bytes / 2**20, 1) for it in settings]
        times = [1e3 * it.wall_seconds for it in settings]
        # Hollow marks leave ours visible where the two tie.
        edge, face, size = (_BLUE, _BLUE, 4) if name == OURS else (_DARK, "none", 8)
        label = printable(name, 60)
        axes.plot(memory, times, markers[name], color=edge, mfc=face, markersize=size, label=label)
    axes.axhline(1e3 * found[PRODUCTS].wall_seconds, color=_LIGHT, label=PRODUCTS, zorder=0)
    axes.set(xscale="log", yscale="log", xlabel="MiB beyond the gradients", ylabel="ms")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def _library(subject: str) -> str:
    return title(subject).partition(",")[0]


def _colour(subject: str) -> str:
    if subject in PARALLEL_PEERS:
        return _DARK
    return _LIGHT if subject in PEERS or subject == COPY else _BLUE
