from types import SimpleNamespace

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
