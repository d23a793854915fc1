import io
from types import SimpleNamespace

from rich.console import Console

from rcal_dist import console


def test_the_time_left_forgets_a_slow_start(monkeypatch):
    lines, clock = [], SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    monkeypatch.setattr(console, "say", lines.append)
    with console.Progress("train", 301, "img", per_count=100) as progress:
        for seconds in [200] + [1] * 300:
            clock.now += seconds
            progress.advance()
    assert "train: 61/301, 100 img/s, 0:04:00 left" in lines
    assert lines[-1] == "train: 301/301, 60 img/s, took 0:08:20"


def test_a_rank_reports_the_work_of_all(monkeypatch):
    lines, clock = [], SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    monkeypatch.setattr(console, "say", lines.append)
    with console.Progress("embed", 300, "img", of_all_ranks=1000) as progress:
        for _ in range(2):
            clock.now += 20
            progress.advance(150)
    assert lines[0] == "embed: 500/1,000, 25 img/s, 0:00:20 left"
    assert lines[-1] == "embed: 1,000/1,000, 25 img/s, took 0:00:40"


def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    monkeypatch.setenv("TERM", "xterm")

    def shown(terminal):
        file = io.StringIO()
        monkeypatch.setattr(console, "_console", Console(file=file, force_terminal=terminal, markup=False))
        with console.Progress("[a]", 30, "img", done=10) as progress:
            progress.note = "[b]"
            clock.now += 20
            progress.advance(10)
        return file.getvalue()

    assert shown(False) == "[a]: 20/30, 0.50 img/s, 0:00:20 left, [b]\n" * 2
    assert all(part in shown(True) for part in ["[a] ", "━", " 20/30, 0.50 img/s, 0:00:20 left, [b]"])


def test_a_table_aligns_by_width_on_screen_and_keeps_text_as_it_is():
    rows = [["[red]a[/red] :cat:", "1.5"], ["猫", "-"], [""]]
    assert console.table(["", "top1"], rows).split("\n") == [
        "                    top1",
        "[red]a[/red] :cat:   1.5",
        "猫                     -",
        "",
    ]


def test_a_table_is_never_wrapped_or_cut(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    long = "a word " * 500 + "more"
    assert console.table(["key", "run"], [["out", long]], "left", gap=3) == f"key   run\nout   {long}"
