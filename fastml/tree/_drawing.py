"""Laying out an outline, and drawing it. Only `plot_tree` imports this, as it needs matplotlib."""

import re
import textwrap
from typing import Any, NamedTuple

import matplotlib.colors
import numpy as np

from fastml.tree._outline import Box

_MOST_BOXES = 2000
_LINE_LENGTH = 24  # Of a branch's label.
_TRIAL_SIZE, _LARGEST_SIZE = 10.0, 14.0  # Of the font.
_HINTING = 1.1  # Small text is up to this much wider than its size says.
_MARGIN = 1.4  # Around a box's text, in font sizes.


class Style(NamedTuple):
    """Parameters of `plot_tree`."""

    filled: bool
    rounded: bool
    ax: Any
    fontsize: Any
    fill_colors: Any


def draw(boxes: list[Box], texts: list[str], has_classes: bool, style: Style) -> list[Any]:
    """Each branch's label stands on top of its box, where no other line passes."""
    if len(boxes) > _MOST_BOXES:
        raise ValueError(f"The tree has {len(boxes)} nodes to draw, and the most is {_MOST_BOXES}. Set max_depth.")
    ax = style.ax
    colours = _colours(boxes, has_classes, style.fill_colors) if style.filled else np.ones((len(boxes), 3))
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.gca()
    ax.clear()
    ax.set_axis_off()
    frame = {"boxstyle": "round" if style.rounded else "square", "lw": 0.8}
    common = {"fontsize": _TRIAL_SIZE, "ha": "center", "xycoords": "axes fraction"}
    nodes = [
        ax.annotate(text, (0, 0), va="center", bbox=frame | {"fc": colour}, zorder=3, **common)
        for text, colour in zip(texts, colours, strict=True)
    ]
    labels = [
        ax.annotate(
            textwrap.fill(re.sub("^> ", ">", box.condition), _LINE_LENGTH),
            (0.5, 1),
            va="bottom",
            **common | {"xycoords": node},
        )
        for box, node in zip(boxes, nodes, strict=True)
    ]
    sizes = np.array([[each.get_window_extent().size for each in pair] for pair in zip(nodes, labels, strict=True)])
    margin = _MARGIN * _TRIAL_SIZE * ax.figure.dpi / 72
    centres, width = _spread(boxes, sizes[:, :, 0].max(axis=1) * _HINTING + margin)
    box_height, label_height = sizes[:, :, 1].max(axis=0) + margin
    n_levels, (room_across, room_down) = max(box.depth for box in boxes) + 1, ax.get_window_extent().size
    needed = n_levels * box_height + (n_levels - 1) * (label_height + 2 * margin)
    size = style.fontsize or min(_TRIAL_SIZE * min(room_across / width, room_down / needed), _LARGEST_SIZE)
    edge = min(box_height * size / _TRIAL_SIZE / room_down / 2, 0.5)
    levels = np.linspace(1 - edge, edge, n_levels)
    places = {box.index: place for place, box in enumerate(boxes)}
    for box, node, label, centre in zip(boxes, nodes, labels, centres, strict=True):
        node.xy = node.xyann = centre / width, levels[box.depth]
        label.set(fontsize=size, anncoords="offset points", position=(0, size / 2))
        node.set_fontsize(size)
        for branch in box.branches:
            line = {"arrowstyle": "-", "color": "0.4", "lw": 0.8, "shrinkA": 0, "shrinkB": 1}
            ax.annotate(
                "",
                (0.5, 1),
                (0.5, 0),
                xycoords=labels[places[branch.index]],
                textcoords=node,
                arrowprops=line,
                zorder=1,
            )
    return nodes + labels[1:]


def _spread(boxes: list[Box], widths: Any) -> tuple[list[float], float]:
    """Give each subtree a stretch of its own. Return the boxes' centres, and the whole width."""
    spans = dict[int, float]()
    for box, width in zip(reversed(boxes), reversed(widths), strict=True):
        spans[box.index] = max(width, sum(spans[branch.index] for branch in box.branches))
    starts, centres = {0: 0.0}, dict[int, float]()
    for box in boxes:
        start = starts[box.index] + (spans[box.index] - sum(spans[branch.index] for branch in box.branches)) / 2
        for branch in box.branches:
            starts[branch.index], start = start, start + spans[branch.index]
    for box, width in zip(reversed(boxes), reversed(widths), strict=True):
        start, stop = starts[box.index], starts[box.index] + spans[box.index]
        ends = (centres[box.branches[0].index], centres[box.branches[-1].index]) if box.branches else (start, stop)
        centres[box.index] = min(max(sum(ends) / 2, start + width / 2), stop - width / 2)
    return [centres[box.index] for box in boxes], spans[0]


def _colours(boxes: list[Box], has_classes: bool, given: Any) -> Any:
    values = np.array([box.values for box in boxes])
    n_colours = values.shape[1] if has_classes else 1
    if given is None:
        palette = matplotlib.colors.hsv_to_rgb([((0.07 + i / n_colours) % 1, 0.6, 0.95) for i in range(n_colours)])
    elif len(palette := matplotlib.colors.to_rgba_array(given)[:, :3]) != n_colours:
        raise ValueError(f"fill_colors must have {n_colours} colours, got {len(palette)}.")
    if has_classes:
        second, first = np.sort(np.pad(values, ((0, 0), (1, 0))), axis=1)[:, -2:].T
        return 1 - (1 - palette[values.argmax(axis=1)]) * ((first - second) / (1 - second))[:, None].clip(0, 1)
    return 1 - (1 - palette) * ((values[:, :1] - values[:, 0].min()) / (np.ptp(values[:, 0]) or 1))
