import re
from types import SimpleNamespace

from warmroute_workers import local_fleet


def test_pauses_double_while_a_worker_keeps_dying_and_start_afresh_after_a_steady_life(
    tmp_path, monkeypatch, capsys
):
    clock, lives = SimpleNamespace(now_s=0.0), []

    def start(*_):
        lives.append(SimpleNamespace(status=None, began_s=clock.now_s, last_lines=lambda _: "out of memory"))
        return lives[-1]

    monkeypatch.setattr(local_fleet, "Child", start)
    monkeypatch.setattr(local_fleet, "_answers", lambda *_: True)
    monkeypatch.setattr(local_fleet, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    worker = local_fleet._Worker("http://127.0.0.1:1", [], {}, tmp_path / "log")
    pauses_s = []
    for life_s in [5] * 8 + [600, 5]:
        assert worker.keep_running()
        clock.now_s = died_s = clock.now_s + life_s
        lives[-1].status = 1
        for _ in range(100):
            if not worker.keep_running() and lives[-1].status is None:
                break
            clock.now_s += 1
        pauses_s.append(lives[-1].began_s - died_s)
    assert pauses_s == [1, 2, 4, 8, 16, 32, 60, 60, 1, 2]
    said = re.findall(r"out of memory\nRestarting the worker at \S+ in (\d+) s", capsys.readouterr().out)
    assert list(map(int, said)) == pauses_s
