"""The engine in the command's own process. Imported only when no daemon is used: it brings trio."""

import argparse
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runnerd import beneath, places
from runnerd.cli.terminal import Stop
from runnerd.runs.site import Site
from runnerd.sandbox import survey
from runnerd.sandbox.profiles import ConfigError
from runnerd.server import logs
from runnerd.server.config import load_config
from runnerd.server.embedded import embedded


def site(options: argparse.Namespace, workspace: str | None = None, **flags: str) -> Site:
    logs.configure(logging.ERROR)
    try:
        config = load_config(options.config, {"skills": options.skills, "profiles": options.profiles, **flags})
        return Site(config, hidden=[os.path.dirname(places.own_socket())], lent_workspace=workspace)
    except ConfigError as error:
        raise Stop(f"{error}.") from None


@contextmanager
def engine(options: argparse.Namespace, workspace: str | None) -> Iterator[Callable[[], socket.socket]]:
    here = site(options, workspace)
    with _lent(workspace, here.confinement.account), embedded(here) as dial:
        yield dial


@contextmanager
def _lent(workspace: str | None, account: tuple[int, int] | None) -> Iterator[None]:
    """A run under root takes its workspace over. A folder that is the user's own is given back."""
    if workspace is None:
        yield
        return
    try:
        os.makedirs(workspace, exist_ok=True)
        fd = os.open(workspace, beneath.FOLDER)
    except OSError as error:
        raise Stop(f"--workspace {workspace}: {error.strerror}.") from None
    with beneath.held(fd):
        owner = os.fstat(fd).st_uid
        try:
            yield
        finally:
            if account and os.fstat(fd).st_uid != owner:
                survey.give_back(fd, account[0], owner)
