"""The dashboard in a real terminal."""

import re

import pytest

_BRAILLE = re.compile("[\u2801-\u28ff]")
_HOSTILE = "[bold red]a[/] [/oops] \x1b[2J\x1b]0;owned\x07\x9b31m\r\x00 :smile: \ud800 café"
_AS_TEXT = r"[bold red]a[/] [/oops] \x1b[2J\x1b]0;owned\x07\x9b31m\x0d\x00 :smile: \ud800"


def on(system):
    return f"import platform; platform.system = lambda: {system!r}"


def test_a_run_from_an_empty_folder_to_its_end_at_80_by_24(terminal, folder):
    terminal.open(folder, 80, 24, on("Darwin"))
    terminal.shows("No run has started", "No sample yet", "q quits")

    folder.describe(steps=100, model="[red]x\x1b[1m")
    folder.write(folder.line(1, initial_eval_loss=5.5))
    terminal.shows(r"run: [red]x\x1b[1m", "the emulator", "Update 1 of 100", "Held-out loss 5.5000")

    folder.train(2, 63)
    folder.write(folder.line(64, eval_loss=1.625, sample=_HOSTILE))
    half_written = folder.line(65)
    folder.write(half_written[:50])
    screen = terminal.shows(
        *("Update 64 of 100, 1 min 12 s left", "Loss 1.5000", "Held-out loss 1.6250", "Update 2,000 ms"),
        *("Learning rate 2.00e-03", "Gradient norm 0.75", "Tokens/s 1,234", "Compiles 9", "Fallbacks 3"),
        *("Memory 1.50 GB", "Engine power 2.75 W", "Sample after update 64", _AS_TEXT, "café", "q quits"),
    )
    shares = re.findall(r"(engine|staging|dW|XLA) [ ━╸╺]+ (\d+)%", screen)
    assert shares == [("engine", "50"), ("staging", "5"), ("dW", "15"), ("XLA", "40")]
    assert "Unreadable" not in screen and "owned" not in terminal.tmux("display", "-p", "#{pane_title}")
    # The held-out loss's first mark has the top row, and the loss falls through the other eight.
    starts = [match.start() for line in screen.splitlines()[3:12] if (match := _BRAILLE.search(line))]
    assert "•" in screen.splitlines()[3] and len(starts) == 8 and starts == sorted(starts) and starts[-1] > starts[0]

    folder.write(half_written[50:])
    terminal.shows("Update 65 of 100")

    chat = "<start>system\nBe brief.<end>\n<start>user\n" + "Why? " * 90 + "<end>\n<start>assistant\n"
    folder.write(folder.line(66, sample=f"{chat}Because\nit rains."))
    terminal.shows("Sample after update 66", "Because ↵ it rains.", "q quits")

    folder.rewind(50)
    folder.train(51, 52, loss=0.25)
    terminal.shows("Update 52 of 100", "Loss 0.2500", "Held-out loss 5.5000", "No sample yet")

    folder.train(53, 100, loss=None, grad_norm=None, skipped=48)
    for width, height, status in [(20, 5, "Update 100 of 10…"), (150, 45, "Update 100 of 100, finished")]:
        terminal.tmux("resize-window", "-x", str(width), "-y", str(height))
        terminal.shows(status)
    screen = terminal.shows("Loss -", "Skipped 48", "─" * 100 + "┐", "q quits")
    assert screen.splitlines()[44].startswith("q quits")

    terminal.tmux("send-keys", "q")
    assert "Tokens/s" not in terminal.shows("status 0 without JAX")
    assert sorted(path.name for path in folder.path.iterdir()) == ["metrics.jsonl", "run.json"]


@pytest.mark.slow
def test_100_000_steps_in_a_wide_terminal(terminal, folder):
    folder.describe(steps=200_000)
    folder.train(1, 49_999)
    folder.train(50_000, 50_000, grad_norm=987.0)
    folder.train(50_001, 100_000)
    terminal.open(folder, 200, 50, on("Linux"))
    drawn = lambda screen: len(_BRAILLE.findall(screen)) > 200
    screen = terminal.shows("Update 100,000 of 200,000, 55 h 33 min left", "80,000", "987", "q quits", when=drawn)
    assert "power" not in screen and not terminal.sudo_calls.exists()

    folder.train(100_001, 100_001)
    terminal.shows("Update 100,001")
    terminal.tmux("send-keys", "C-c")
    terminal.shows("status 0")


@pytest.mark.slow
def test_a_folder_that_turns_unreadable_ends_the_view_with_one_message(terminal, folder):
    terminal.open(folder, 80, 24)
    terminal.shows("q quits")
    folder.describe(steps=1, version=99)
    assert "Traceback" not in terminal.shows("jax-ane dashboard: error:", "format version 99", "status 1")
