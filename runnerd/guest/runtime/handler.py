"""Runs `execute` of a skill's handler.py, and tells the daemon what came of it."""

from __future__ import annotations

import _socket
import asyncio
import atexit
import fcntl
import functools
import gc
import importlib
import io
import json
import logging
import os
import select
import site
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from .. import layout, packets
from .channel import Channel

# The C class behind IOBase matches the same files, without the slow subclass check of an abstract class.
_FILE = io.IOBase.__bases__[0]

_REHEARSALS = 10  # Python specialises a function's bytecode once it has been called 8 times
_OWN_HANDLER = b"async def execute(input_data, runtime_context): return input_data"


class _BadHandler(Exception):
    """handler.py loads, but has no `execute` that can be called."""


def main(job: dict[str, Any], sock: packets.Socket) -> NoReturn:
    """Run the handler, send its result or its fault to the daemon, and exit."""
    channel = Channel(sock)
    pid = os.getpid()
    exit_code = 1
    try:
        word, value, exit_code = _run(job, channel)
        if os.getpid() == pid:  # a child that the handler forked may return here too
            try:
                channel.send(word, value)
            except Exception as error:
                exit_code = 1
                channel.send("fault", _fault("bad_result", f"The handler's result is not JSON: {error}"))
            _shut_down()
    finally:
        os._exit(exit_code)


def warm_up() -> None:
    """Do in the template what each run would otherwise do first, and make the event loop that the runs inherit."""
    importlib.import_module("concurrent.futures.thread")
    # A lookup that replaces an entry of this cache writes to the name that was there, on some page that no run needs.
    vars(sys).get("_clear_internal_caches", sys._clear_type_cache)()
    for _ in range(_REHEARSALS):
        _rehearse()


def _rehearse() -> None:
    """Take a handler of our own through the steps of a run, and leave nothing of it behind.

    Python notes in its caches where it has found each attribute. A worker that had to do that itself would write to,
    and so copy, pages all over the template's memory.
    """
    prepare()
    loop = _event_loop()
    ours, theirs = _socket.socketpair()
    channel = Channel(ours)
    module = ModuleType("handler")
    exec(compile(_OWN_HANDLER, "handler.py", "exec", dont_inherit=True), vars(module))
    with open(os.devnull, "rb", buffering=0) as nothing:
        context = json.loads(nothing.read() + b'{"some": ["text", 1]}')
    channel.send("result", loop.run_until_complete(_call(module, {"some": "text"}, context, channel)))
    asyncio.all_tasks(loop)
    loop.remove_reader(ours.fileno())
    ours.close()
    theirs.close()


def prepare() -> None:
    """Repair what a forked worker inherited from the template, above all its event loop.

    The worker has closed the loop's descriptors, so this opens new ones under the same numbers. Making a new loop
    would work too, but would copy 150 pages.
    """
    main_thread: Any = threading.main_thread()
    main_thread._native_id = os.getpid()
    vars(logging)["_startTime"] = time.time() if isinstance(vars(logging)["_startTime"], float) else time.time_ns()
    loop: Any = _event_loop()
    wanted = (loop._selector.fileno(), loop._ssock.fileno(), loop._csock.fileno())
    poll, pair = select.epoll(), _socket.socketpair()
    made = [fcntl.fcntl(one.fileno(), fcntl.F_DUPFD, max(wanted) + 1) for one in (poll, *pair)]
    for one in (poll, *pair):
        one.close()
    for fd, number in zip(made, wanted):
        os.set_blocking(fd, False)
        os.dup2(fd, number, inheritable=False)
        os.close(fd)
    loop._selector._selector.register(wanted[1], select.EPOLLIN)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _run(job: dict[str, Any], channel: Channel) -> tuple[str, Any, int]:
    """Return the kind of message to send (result or fault), its value, and the exit code."""
    loop = _event_loop()
    try:
        with open(layout.STDIN, "rb", buffering=0) as input_file:
            input_data = json.loads(input_file.read())
        with open(layout.CONTEXT, "rb", buffering=0) as context_file:
            context = json.loads(context_file.read())
        # Since 3.13 pools take their size from this. Python started before the run's PYTHON_CPU_COUNT was set.
        if hasattr(os, "process_cpu_count"):
            vars(os)["process_cpu_count"] = lambda: min(len(os.sched_getaffinity(0)), os.cpu_count() or 1)
        sys.argv[:] = [job["handler"]]
        sys.path[:0] = job["import_path"]
        for packages in job["import_path"][1:]:
            site.addsitedir(packages)  # for its .pth files
        module = _load(job["handler"])
        return "result", loop.run_until_complete(_call(module, input_data, context, channel)), 0
    except SystemExit as request:
        text = f"The handler called sys.exit({request.code!r}) instead of returning a result."
        return "fault", _fault("exit_code", text), request.code if isinstance(request.code, int) else 1
    except _BadHandler as error:
        return "fault", _fault("exception", str(error), author=True), 1
    except BaseException as error:
        return "fault", _report_exception(error, os.path.dirname(job["handler"])), 1


def _load(path: str) -> ModuleType:
    module = sys.modules["handler"] = ModuleType("handler")
    module.__file__ = path
    with open(path, "rb", buffering=0) as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))
    return module


async def _call(module: ModuleType, input_data: Any, context: dict[str, Any], channel: Channel) -> Any:
    context.update(channel.live_objects())
    expected = "handler.py needs `async def execute(input_data, runtime_context)`"
    if not callable(getattr(module, "execute", None)):
        raise _BadHandler(f"{expected}, and has no such function.")
    try:
        called = module.execute(input_data, context)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise _BadHandler(f"{expected}: {error}.") from None
    return await called if hasattr(called, "__await__") else called


def _report_exception(error: BaseException, skill_dir: str) -> dict[str, Any]:
    """Print the traceback from the skill's first frame on, and sum it up in a line."""
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith(("<frozen", layout.ARCHIVE))]
    own = [frame for frame in frames if frame.filename.startswith(skill_dir + "/")]
    report.stack[:] = frames[frames.index(own[0]) :] if own else []
    with suppress(OSError):
        os.write(2, "".join(report.format()).encode(errors="replace"))

    text = f"{type(error).__name__}: {report}".removesuffix(": ")
    if own and not isinstance(error, SyntaxError):
        text += f" ({os.path.relpath(own[-1].filename, skill_dir)}, line {own[-1].lineno})"
    if isinstance(error, MemoryError):
        return _fault("memory", text)
    return _fault("exception", text, author=isinstance(error, (SyntaxError, ImportError)))


def _fault(reason: str, text: str, *, author: bool = False) -> dict[str, Any]:
    return {"reason": reason, "text": text, "author": author}


def _shut_down() -> None:
    """Do the parts of Python's shutdown that a skill can notice, without waiting for its threads."""
    loop = _event_loop()
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=1))
    atexit._run_exitfuncs()
    streams = (sys.stdout, sys.stderr)
    files = [found for found in gc.get_objects() if issubclass(type(found), _FILE) and found not in streams]
    files.reverse()
    for file in (*streams, *sorted(files, key=_depth)):
        with suppress(Exception):
            if file in streams:
                file.flush()
            elif file.writable() and file.fileno() > 2:
                file.close()


def _depth(file: Any) -> int:
    """Wrappers must close before what they wrap: text first, then such as gzip's, and a plain file's buffer last.

    The collector lists objects by generation, so its order doesn't say which is the newer.
    """
    if type(file) is io.FileIO:
        return 3
    with suppress(Exception):  # it may be detached
        if type(file) in (io.BufferedWriter, io.BufferedRandom) and type(file.raw) is io.FileIO:
            return 2
    return 0 if type(file) is io.TextIOWrapper else 1
