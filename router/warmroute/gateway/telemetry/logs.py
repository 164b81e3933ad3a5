"""Log lines: JSON for machines, or text for a terminal. Either way a value cannot start a new line."""

import logging
import re
import sys
import time
import traceback
from typing import Any

import msgspec

from warmroute.gateway.telemetry.log_writer import LogWriter

_PLAIN_WORD = re.compile(r"[\w./:+@-]+", re.ASCII)


def configure_logs(level: str, log_format: str) -> None:
    as_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    handler = LogWriter(sys.stderr.fileno())
    handler.setFormatter(TextFormatter() if as_text else JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("warmroute").setLevel(level.upper())
    # Our lines show no thread, process or source file, so spare each request the work of looking them up.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None  # as the logging manual's section on optimization says
    # aiohttp logs a malformed request with its bytes, which may hold a key.
    logging.getLogger("aiohttp.server").disabled = True


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03d}Z"
        line = {
            "time": stamp,
            "level": record.levelname.lower(),
            "message": _without_surrogates(record.getMessage()),
        }
        return msgspec.json.encode(line | _fields(record)).decode()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%H:%M:%S", time.localtime(record.created))
        message = record.getMessage()
        words = [stamp, f"{record.levelname:<7}", message if message.isprintable() else ascii(message)]
        return " ".join(words + [f"{name}={_word(value)}" for name, value in _fields(record).items()])


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields: dict[str, Any] = record.__dict__.get("fields", {})
    if record.exc_info and record.exc_info[0]:
        # An exception's own text may quote a prompt, so only its type and place are given.
        frames = traceback.extract_tb(record.exc_info[2])
        trace = [f"{frame.filename}:{frame.lineno}" for frame in frames]
        return fields | {"exception": record.exc_info[0].__name__, "trace": trace}
    return fields


def _word(value: object) -> str:
    return value if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) else ascii(value)


def _without_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
