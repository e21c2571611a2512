"""A package template: a template that has also imported trusted packages, and whose children can run scripts.

It starts with the flags and variables of a script's own interpreter, and with no package on its path. It imports
packages only once it has no capability on the host, and sees only those that the operator trusts.

    daemon:   {steps, account, filters, modules, masked}
    template: {memory, failed}   The imports are done. From here on it is a template like any other.
"""

from __future__ import annotations

import gc
import io
import os
import sys
import threading
import tokenize
from functools import partial
from typing import Any, NoReturn

from .. import kernel, layout, packets, simple_command
from ..preloading import certificates, recording, relayed, suitability
from ..preloading.hidden import HiddenPackages
from ..preloading.script import Script, rehearse
from ..runtime import handler
from . import command, init, pages, privileges, rehearsal, template, watchdog, worker
from .interpreters import Interpreters

_REHEARSALS = 10  # Python specialises a function's bytecode once it has been called 8 times
_RESTART_HANDLER = (
    f"import sys; sys.path.insert(0, {layout.ARCHIVE!r}); from {layout.PACKAGE}.runtime import handler as h; "
    "del sys.path[0]; h.main({job!r}, h.packets.Socket(fileno={channel}))"
)


def main(control_fd: int) -> NoReturn:
    control = packets.Socket(fileno=control_fd)
    order = packets.receive(control)[0]
    if order["account"]:
        _leave_the_host(order["account"], control_fd)
    for folder in order["masked"]:  # Without root's rights, a child might not reach the folder to hide it.
        os.stat(folder)

    del sys.path[0]  # the working folder, which `-c` puts there
    for name in ("LD_BIND_NOW", "PWD"):
        os.environ.pop(name, None)
    variables = dict(os.environb)
    if os.path.isdir(layout.PYTHON_PACKAGES):
        sys.path.insert(0, layout.PYTHON_PACKAGES)
    descriptors = set(os.listdir("/proc/self/fd"))
    packages = recording.record(order["modules"])
    gc.collect()
    if threading.active_count() > 1 or set(os.listdir("/proc/self/fd")) - descriptors:
        sys.exit("A preloaded package has left a thread running or a file open, and so can't be forked.")

    failed = [name for name in order["modules"] if "." not in name and name not in sys.modules]
    certificates.load_lazily({os.environ.get("SSL_CERT_FILE", ""), f"{layout.PYTHON_PACKAGES}/certifi/cacert.pem"})
    _compile_common_patterns()
    hidden = HiddenPackages(packages, variables)
    for _ in range(_REHEARSALS):
        rehearse(hidden)
    gc.collect()
    pages.fill_gaps()
    setup = _Setup(order["steps"], hidden)
    template.prepare_to_fork(control, setup, order["filters"])
    template.learn_pages(setup, None, partial(rehearsal.of_a_script, variables))
    packets.send(control, {"memory": setup.preloaded.private, "failed": failed})
    template.serve(control, setup)


def _compile_common_patterns() -> None:
    """These modules compile regular expressions at their first use, which each run would otherwise pay for."""
    import argparse  # not at the top, so that the recorder sees its import

    argparse.ArgumentParser().parse_args([])
    list(tokenize.generate_tokens(io.StringIO("x").readline))  # as `inspect` does


def _leave_the_host(account: list[int], control_fd: int) -> None:
    """Under a daemon that is root: go on as the skills' account, as pid 1 and uid 0 of namespaces of its own."""
    # A user namespace may mount a /proc only where one is wholly visible, and bwrap has covered parts of this one.
    kernel.mount("proc", "/proc", "proc", kernel.MS_NOSUID | kernel.MS_NODEV, None)
    privileges.become(account)
    kernel.prctl(kernel.PR_SET_DUMPABLE, 1)  # for as long as it takes to write its own id maps
    privileges.enter_user_namespace(0, 0, also=kernel.CLONE_NEWNS | kernel.CLONE_NEWPID)
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    if pid := os.fork():
        os.close(control_fd)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


class _Setup(template.Setup):
    def __init__(self, system_steps: list[list[Any]], hidden: HiddenPackages) -> None:
        super().__init__(system_steps)
        self._hidden = hidden
        self.preloaded = watchdog.Preloaded.of_this_process()

    def prepare_worker(self) -> None:
        """There is no event loop to repair: a script must not find one."""
        rehearse(self._hidden)

    def start_job(self, job: dict[str, Any], channel: packets.Socket) -> NoReturn:
        if not job["argv"]:
            self._run_handler(job, channel)
        channel.close()
        if job["argv"][0] == sys.executable:
            script = Script(job["argv"], self._hidden, job["foreign_modules"])
            if script.prepare() and script.compile():
                script.set_signals()
                script.run(sys.executable)
        elif job["argv"][1:] == [layout.COMMAND]:
            with open(layout.COMMAND, "rb", buffering=0) as file:
                text = file.read(2 * simple_command.MAX_BYTES)
            relayed.run_without_a_shell(text, self._hidden, job["foreign_modules"])
        worker.execute(job["argv"])

    def interpreters(self, order: init.Order, confiner: command.Confiner) -> Interpreters:
        foreign = order["commands"]["foreign_modules"]
        serve = partial(relayed.serve, hidden=self._hidden, foreign=foreign)
        return Interpreters(confiner, serve, partial(relayed.run_without_a_shell, hidden=self._hidden, foreign=foreign))

    def _run_handler(self, job: dict[str, Any], channel: packets.Socket) -> NoReturn:
        hidden = self._hidden
        hidden.reveal(layout.PACKAGE)  # As in any template, a skill's files can't shadow what the guest has imported.
        folders = [folder for folder in job["import_path"] if folder != layout.PYTHON_PACKAGES]
        provided = hidden.names_in(folders).union(job["foreign_modules"]) - sys.modules.keys()
        source = suitability.source_of(job["handler"])
        if suitability.suits_the_packages(hidden, provided) and not suitability.sets_what_imports_read(
            hidden, source, folders
        ):
            hidden.begin(provided, job["import_path"])
            handler.main(job, channel)
        os.set_inheritable(channel.fileno(), True)
        without_secrets = {name: job[name] for name in ("handler", "import_path")}
        start = _RESTART_HANDLER.format(job=without_secrets, channel=channel.fileno())
        worker.execute([sys.executable, "-I", "-B", "-u", "-X", "utf8", "-c", start])
