"""One line for each event on stderr: readable on a terminal, JSON anywhere else."""

import json
import logging
import os
import select
import sys
from contextlib import suppress

import structlog
from structlog.typing import Processor

_JSON = json.JSONEncoder(default=repr)
_MAX_BACKLOG = 4 * 2**20


class _Stderr:
    """Never waits: a log collector that stalls must not stop the loop that enforces the limits."""

    def __init__(self) -> None:
        self._backlog = bytearray()
        self._dropped = 0

    def msg(self, line: str) -> None:
        self._flush()
        if len(self._backlog) > _MAX_BACKLOG:
            self._dropped += 1
            return
        if self._dropped:
            self._backlog += b'{"event": "log_lines_dropped", "count": %d, "level": "warning"}\n' % self._dropped
            self._dropped = 0
        self._backlog += line.encode(errors="backslashreplace") + b"\n"
        self._flush()

    info = warning = error = exception = msg

    def _flush(self) -> None:
        with suppress(OSError):
            while self._backlog and select.select([], [2], [], 0)[1]:
                del self._backlog[: os.write(2, self._backlog[: select.PIPE_BUF])]


def configure(level: int = logging.INFO) -> None:
    # Values are quoted either way, so a name with a newline or an escape in it stays text.
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(
            repr_native_str=True, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer(lambda event, **_: _JSON.encode(event))
    )
    stderr = _Stderr()
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,  # plain text: richer tracebacks show local variables
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: stderr,
        cache_logger_on_first_use=True,
    )
