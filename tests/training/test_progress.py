import io
import re
import sys

from support import planned

import sparktrain as st
from sparktrain.training.observers.progress import Progress

LINE = r"epoch 2/2, loss 0.25, val_accuracy 0.9, [\d,]+ rows/s, 00:00 left"


def shown(monkeypatch, *, is_terminal, enabled=True):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    progress = Progress(planned(st.LinearSVC(), 100, 2)[0].schedule, enabled=enabled)
    for epoch in (1, 2):
        progress.round_ended(epoch, 60, 1.0)
        progress.round_ended(epoch, 40, 0.5 / epoch)
        progress.epoch_ended({"epoch": epoch, "loss": 0.5 / epoch, "val_accuracy": 0.9})
    progress.close()
    return stream.getvalue()


def test_a_terminal_gets_one_bar(monkeypatch):
    text = shown(monkeypatch, is_terminal=True)
    assert text.count("\n") == 1
    assert " 30%|" in text
    assert re.search(r"100%\|.*" + LINE, text)


def test_a_log_gets_a_plain_line_for_each_epoch(monkeypatch):
    assert re.fullmatch(f"sparktrain: epoch 1/2, [^\r\n]*\nsparktrain: {LINE}\n", shown(monkeypatch, is_terminal=False))


def test_progress_can_be_turned_off(monkeypatch):
    assert shown(monkeypatch, is_terminal=True, enabled=False) == ""
