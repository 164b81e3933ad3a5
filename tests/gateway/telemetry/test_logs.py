import json
import logging
import sys

import pytest

from warmroute.gateway.telemetry.logs import JsonFormatter, TextFormatter

HOSTILE = 'x\n12:00:00 ERROR forged \x1b[2J "é'


def record(message, fields, exc_info=None):
    made = logging.LogRecord("warmroute", logging.INFO, "", 0, message, (), exc_info)
    made.fields = fields
    return made


def test_a_terminal_line_is_readable():
    line = TextFormatter().format(record("request", {"id": "a1", "status": 200, "worker": "http://w:1"}))
    assert line.endswith(" INFO    request id=a1 status=200 worker=http://w:1")


def test_text_from_outside_stays_text():
    assert TextFormatter().format(record(HOSTILE, {"model": HOSTILE})).isprintable()
    line = JsonFormatter().format(record(HOSTILE + "\ud83e", {"model": HOSTILE}))
    assert (line.isprintable(), json.loads(line)["model"]) == (True, HOSTILE)


@pytest.mark.parametrize("formatter", [JsonFormatter(), TextFormatter()])
def test_an_exception_is_logged_without_its_text(formatter):
    try:
        raise KeyError("the prompt")
    except KeyError:
        line = formatter.format(record("bug", {}, sys.exc_info()))
    assert ("KeyError" in line, "test_logs.py" in line, "the prompt" in line) == (True, True, False)
