"""One line for each event on stderr: readable on a terminal, JSON anywhere else."""

import logging
import os
import sys
from contextlib import suppress

import structlog
from structlog.typing import Processor


class _Stderr:
    def msg(self, line: str) -> None:
        with suppress(OSError):  # a log that can't be written must not cost a run its result
            os.write(2, line.encode(errors="backslashreplace") + b"\n")

    info = warning = error = exception = msg


def configure(level: int = logging.INFO) -> None:
    # Values are quoted either way, so a name with a newline or an escape in it stays text.
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(
            repr_native_str=True, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,  # plain text: richer tracebacks show local variables
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
