import re
import time

from fsod.utils import progress
from fsod.utils.progress import Progress


def test_redirected_output_gets_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0.001)
    with Progress("Predicting", 2, "images") as progress_bar:
        for _ in range(2):
            time.sleep(0.01)
            progress_bar.update()
    assert re.fullmatch(r"(Predicting [12]/2 images, [\d:]+ elapsed, [\d:]+ remaining\n){2}", capsys.readouterr().err)


def test_redirected_output_is_silent_within_interval(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 1000)
    with Progress("Training", 1.0) as progress_bar:
        progress_bar.update(1.0)
    assert not capsys.readouterr().err
