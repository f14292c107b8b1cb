"""The live view: one Rich layout, which Textual redraws every second and when the terminal is resized."""

import os
import re
import threading
from typing import ClassVar

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.layout import Layout
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.rule import Rule
from rich.table import Table
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widget import Widget

from jax_ane.dashboard import figures, power
from jax_ane.dashboard.history import History
from jax_ane.dashboard.plots import Plot, Series, Summary
from jax_ane.printable import printable

_REFRESH_SECONDS = 1
_FIGURES_WIDTH, _FIGURES_HEIGHT = 30, 12
_LOSS_COLOUR, _HELD_OUT_COLOUR, _RATE_COLOUR = "cyan", "magenta", "green"
_LONGEST_TEXT = 10_000  # characters, which is more than a screen shows


def watch(run: History) -> None:
    """Shows the run until the user quits."""
    for stale in ("COLUMNS", "LINES"):  # Textual would trust an exported size over the terminal's, and never resize.
        os.environ.pop(stale, None)
    app = _Dashboard(run)
    if error := app.run(mouse=False):  # The terminal keeps the mouse, so that a sample can be selected.
        raise error
    if app.return_code:
        raise RuntimeError("The dashboard failed, as shown above. Training is not affected.")


class _Dashboard(App[Exception]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("q,ctrl+c", "quit", priority=True)]

    def __init__(self, run: History) -> None:
        super().__init__()
        self._view = _View(run)

    def compose(self) -> ComposeResult:
        yield self._view

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_SECONDS, self._follow_run)
        threading.Thread(target=self._follow_power, daemon=True).start()

    def _follow_run(self) -> None:
        try:
            self._view.run.refresh()
        except (OSError, ValueError) as error:
            self.exit(error)
        self._view.refresh()

    def _follow_power(self) -> None:
        for reading in power.readings():
            self._view.power = {"Engine power": reading}


class _View(Widget):
    DEFAULT_CSS = "_View { height: 100%; }"

    def __init__(self, run: History) -> None:
        super().__init__()
        self.run = run
        self.power: dict[str, str] = {}

    def render(self) -> RenderableType:
        run, height = self.run, self.size.height
        losses = [Series(run.curves["loss"], _LOSS_COLOUR), Series(run.curves["eval_loss"], _HELD_OUT_COLOUR, False)]
        top, rates, whole = Layout(minimum_size=_FIGURES_HEIGHT), Layout(size=height * 2 // 9), Layout()
        top.split_row(Layout(Plot(losses)), Layout(_figures(run, self.power), size=_FIGURES_WIDTH))
        rates.split_row(*_rates(run))
        warnings = _line(f"{figures.damage(run)}  {figures.misses(run)}".strip(), "yellow")
        footer = Text.assemble(
            ("q", "bold"), " quits; training goes on.  ", warnings, no_wrap=True, overflow="ellipsis"
        )
        text = _ending(run.sample or "", self.app.console, self.size.width, height // 5 - 1)
        sample = Group(Rule(_line(figures.sample_title(run)), align="left", style="dim"), text)
        whole.split_column(
            Layout(_header(run), size=2), top, rates, Layout(sample, size=height // 5), Layout(footer, size=1)
        )
        return whole


def _header(run: History) -> RenderableType:
    progress = Table.grid(expand=True, padding=(0, 2))
    progress.add_column()
    progress.add_column(ratio=1)
    progress.add_row(_line(figures.status(run)), _bar(run.step / run.total_steps if run.total_steps > 0 else 0))
    # In a narrow terminal the folder gives way to the device, which says whether the figures are an emulator's.
    title = Table.grid(padding=(0, 1), expand=True)
    title.add_column(ratio=1)
    title.add_column()
    title.add_row(_line(figures.title(run), "bold"), _line(figures.device(run)))
    return Group(title, progress)


def _figures(run: History, power_row: dict[str, str]) -> RenderableType:
    def row(name: str, value: str, style: str = "", middle: RenderableType = "") -> Table:
        table = Table.grid(expand=True)
        table.add_column(min_width=10)
        table.add_column(ratio=1)
        table.add_column(min_width=5, justify="right")
        table.add_row(_line(name, style), middle, _line(value, style))
        return table

    rows = [row(*item, colour) for item, colour in zip(figures.losses(run).items(), (_LOSS_COLOUR, _HELD_OUT_COLOUR))]
    rows += [row(*item) for item in figures.update_time(run).items()]
    rows += [row(f"  {name}", f"{share:.0%}", middle=_bar(share)) for name, share in figures.split(run).items()]
    for name, value in (figures.counts(run) | power_row).items():
        is_warning = name in ("Fallbacks", "Skipped") and run.latest(name.lower()) > 0
        rows.append(row(name, value, "bold yellow" if is_warning else ""))
    return Padding(Group(*rows), (0, 0, 0, 2))


def _rates(run: History) -> list[Layout]:
    # A spike of the gradient stays visible however long the run is.
    summaries: dict[str, Summary] = {"lr": np.mean, "grad_norm": np.max, "tokens_per_second": np.mean}
    panes = []
    for (name, value), (key, summary) in zip(figures.rates(run).items(), summaries.items()):
        plot = Plot([Series(run.curves[key], _RATE_COLOUR, summary=summary)], is_small=True)
        panes.append(Layout())
        panes[-1].split_column(Layout(_line(f"{name} {value}", "bold"), size=1), Layout(Padding(plot, (0, 2, 0, 0))))
    return panes


def _bar(share: float) -> RenderableType:
    return ProgressBar(total=1, completed=share, complete_style=_LOSS_COLOUR, finished_style=_RATE_COLOUR)


def _ending(sample: str, console: Console, width: int, height: int) -> Text:
    """Returns as much of a sample's end as fits, since the model's own words come after the prompt."""
    text = _text(sample[-_LONGEST_TEXT:])
    if min(width, height) < 1 or len(text.wrap(console, width)) <= height:
        return text
    flowing = Text(re.sub(r"\s*\n\s*", " ↵ ", text.plain.strip()).replace("\t", " "))
    return Text("\n").join(flowing.wrap(console, width)[-height:])


def _text(text: str) -> Text:
    """Returns text from the run as it is: neither the terminal nor Rich's markup acts on it."""
    return Text(printable(text[:_LONGEST_TEXT]).encode(errors="backslashreplace").decode())


def _line(text: str, style: str = "") -> Text:
    return Text(_text(text).plain.replace("\n", " "), style, no_wrap=True, overflow="ellipsis")
