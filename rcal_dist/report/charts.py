"""The page's charts, as SVG data URLs. No text of the user's goes into them."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import NDArray

MOST_POINTS = 2000
WIDTH_INCHES = 10.5
GROUP_COLOURS = {"many": "#1f5fa8", "medium": "#1b8a7a", "few": "#c2571a"}
GREY = "#5c6672"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8c0c9",
    "axes.labelcolor": GREY,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e8ebef",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "svg.hashsalt": "rcal",  # The same run gives the same page.
}


@matplotlib.rc_context(STYLE)
def head_to_tail(sizes: NDArray[np.integer], accuracy: NDArray[np.floating], groups: NDArray[np.str_]) -> str:
    """Each class's accuracy and training size, largest class first."""
    figure = Figure((WIDTH_INCHES, 3.8))
    above, below = figure.subplots(2, sharex=True, height_ratios=(2.2, 1))
    figure.subplots_adjust(0.06, 0.12, 0.99, 0.92, hspace=0.35)
    for name, colour in GROUP_COLOURS.items():
        members = np.flatnonzero(groups == name)
        shown = members[:: len(sizes) // MOST_POINTS + 1]
        dots = {"color": colour, "markersize": np.clip(45 / len(sizes) ** 0.5, 2, 7), "clip_on": False}
        above.plot(shown + 1, accuracy[shown], "o", **dots)
        below.plot(shown + 1, sizes[shown].clip(min=1), "o", **dots)
        if np.isfinite(accuracy[members]).any():
            above.hlines(np.nanmean(accuracy[members]), members[0] + 0.6, members[-1] + 1.4, colour)
    above.set(title="Top-1 of each class, %, and the mean of each group", ylim=(0, 100))
    below.set(title="Training images", yscale="log", xlabel="Classes, from the largest to the smallest")
    below.set_ylim(10 ** np.floor(np.log10(max(sizes.min(), 1))), 10 ** np.ceil(np.log10(sizes.max() + 1)))
    below.yaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
    below.tick_params(which="minor", left=False)
    below.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _as_url(figure)


@matplotlib.rc_context(STYLE)
def curves(series: Mapping[str, Mapping[int, float]]) -> str:
    """A panel for each title, of values by step."""
    figure = Figure((WIDTH_INCHES, 2.3))
    panels = figure.subplots(1, len(series), squeeze=False)[0]
    figure.subplots_adjust(0.06, 0.2, 0.99, 0.88, wspace=0.22)
    for panel, (title, points) in zip(panels, series.items(), strict=True):
        steps, values = np.array(list(points.items()))[:: len(points) // MOST_POINTS + 1].T
        panel.plot(steps, values, color=GROUP_COLOURS["many"], marker="." if len(steps) < 20 else None)
        panel.set(title=title, xlabel="Step", xlim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    panels[-1].set_ylim(0, 1.15 * values.max())  # A rate, whose jitter would otherwise fill the panel.
    return _as_url(figure)


def _as_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
