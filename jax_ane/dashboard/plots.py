"""Curves in Braille dots, as Rich renderables that fill the space they are given."""

import dataclasses
from collections.abc import Callable

import numpy as np
import plotext
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from jax_ane.dashboard.history import Curve

Summary = Callable[[np.ndarray], float]

_SMALLEST_WIDTH, _SMALLEST_HEIGHT = 16, 3
_ROWS_PER_TICK, _COLUMNS_PER_TICK = 6, 12


@dataclasses.dataclass(frozen=True)
class Series:
    """A curve as a line, or as marks that leave a line beneath them visible."""

    curve: Curve
    colour: str
    is_line: bool = True
    summary: Summary = np.mean

    def thinned(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns as many steps and values as `width` columns show, each value the summary of a stretch."""
        count = min(2 * width if self.is_line else width // 3, len(self.curve.values))
        steps, values = (np.array_split(np.array(column), count) for column in (self.curve.steps, self.curve.values))
        return np.array([piece[-1] for piece in steps]), np.array([self.summary(piece) for piece in values])


@dataclasses.dataclass(frozen=True)
class Plot:
    """Series from step 0 to their last. A small plot has no frame and no steps, and its values start from zero."""

    series: list[Series]
    is_small: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, height = options.max_width, options.max_height
        drawn = [series for series in self.series if series.curve.values]
        if not drawn or width < _SMALLEST_WIDTH or height < _SMALLEST_HEIGHT:
            return
        points = [series.thinned(width) for series in drawn]
        all_steps, all_values = np.concatenate(points, axis=1)
        last, low = max(all_steps.max(), 1), all_values.min(initial=0 if self.is_small else np.inf)
        span = all_values.max() - low or max(abs(low), 1)

        figure = plotext.figure
        figure.clear()
        plotext.terminal.limit(False, False)
        figure.plot_size(width, height)
        figure.theme("colorless")
        figure.axes(not self.is_small)
        # plotext aborts the process on values as far apart as a diverging run's, so it sees only the unit square.
        for series, (steps, values) in zip(drawn, points):
            marker = plotext.marker("braille" if series.is_line else "•", plotext.pixel(series.colour))
            signal = figure.signal((steps / last).tolist(), ((values - low) / span).tolist(), marker=marker)
            figure.draw(signal.lines(series.is_line))
        levels = np.linspace(0, 1, 2 + height // _ROWS_PER_TICK).tolist()
        figure.ruler("y").lim(0, 1).ticks(levels, [_label(low + level * span) for level in levels])
        marks = [] if self.is_small else _round_steps(last, width // _COLUMNS_PER_TICK)
        figure.ruler("x").lim(0, 1).ticks([float(mark / last) for mark in marks], [f"{mark:,}" for mark in marks])
        yield Text.from_ansi(figure.build().string().rstrip("\n"), no_wrap=True)


def _label(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def _round_steps(last: float, count: int) -> list[int]:
    """Returns about `count` multiples of a round number, from 0 to `last`."""
    unit = 10 ** (len(str(int(last / count))) - 1)
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * (count + 1) >= last)
    return list(range(0, int(last) + 1, spacing))
