"""Run a skill in the sandbox. Events go to stderr and the envelope to stdout. A script's arguments follow --."""

import argparse
import os
import signal
import time

from runnerd.cli import connect, values
from runnerd.cli.terminal import EventPrinter, Exit, Stop, harmless, one_line, print_json, say
from runnerd.client.blocking import RunStream
from runnerd.client.exchange import RunOptions
from runnerd.contract.messages import Explanation, Json, RunResult

_EXIT = {"ok": Exit.OK, "failed": Exit.FAILED, "rejected": Exit.USAGE, "killed": Exit.KILLED}


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("skill", metavar="SKILL", type=values.text, help="a name, or the path of a skill's folder")
    add("pairs", metavar="key=value", type=values.text, nargs="*", default=[], help="input; JSON if it can be")
    add("--input", metavar="JSON|@file|-", help="the input as an object; key=value wins over it")
    add("--context", metavar="JSON|@file", help="the runtime context")
    add("--script", metavar="PATH", type=values.text, help="run this file of the skill")
    add(
        "--env",
        metavar="NAME[=VALUE]",
        type=values.text,
        action="append",
        default=[],
        help="a secret variable",
    )
    add("--stdin", metavar="FILE|-", help="a script's standard input, as text")
    add("--file", metavar="PATH", action="append", default=[], help="copy it into the workspace, as an attachment")
    add("--with", metavar="PKG", dest="packages", type=values.text, action="append", help="a Python package")
    add("--workspace", metavar="DIR", type=values.text, help="work in this folder; default: a new one, kept")
    add("--profile", metavar="P", type=values.text, help="default, strict, heavy, or one of the operator's")
    add("--limit", metavar="KEY=N", action="append", default=[], help="such as wall_sec=10")
    add("--allow-host", metavar="H", type=values.text, action="append", help="host, host:port or *.example.com")
    add("--llm", metavar="FILE", help="YAML or JSON with the model's base_url, model, provider and api_key")
    add("--llm-url", metavar="URL", type=values.text, help="the model's base URL")
    add("--llm-model", metavar="NAME", type=values.text)
    add("--llm-provider", metavar="NAME", type=values.text, help="such as openai or anthropic")
    add("--llm-key-env", metavar="NAME", type=values.text, help="the variable that holds the model's key")
    add("--explain", action="store_true", help="print what the run would get, and run nothing")
    add("--json", action="store_true", help="print the whole result")
    connect.describe(parser)


def main(options: argparse.Namespace) -> Exit:
    skill = connect.skill_name(options)
    workspace = os.path.realpath(options.workspace) if options.workspace else None
    request = _request(options, workspace)
    with connect.client(options, workspace) as client:
        if options.file and not options.explain:
            from runnerd.cli.uploads import with_files

            request["context"] = with_files(client, dict(request["context"] or {}), options.file)
        if options.explain:
            return _explain(client.explain(skill, **request), whole=options.json)
        with client.stream(skill, **request) as stream:
            interrupted = _follow(stream)
    _report(stream.result, whole=options.json)
    if interrupted:
        return Exit.INTERRUPTED
    return Exit.UNAVAILABLE if stream.result.reason == "sandbox_unavailable" else _EXIT[stream.result.status]


def _request(options: argparse.Namespace, workspace: str | None) -> RunOptions:
    context = values.json_object("--context", options.context)
    if connection := _model(options):
        earlier = context.get("_llm_conn")
        context["_llm_conn"] = (earlier if isinstance(earlier, dict) else {}) | connection
    if workspace:
        context["workspace_dir"] = workspace
    elif not context.get("workspace_dir") and not context.get("role_id"):
        context["role_id"] = "cli"
        context["session_id"] = context.get("session_id") or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    return {
        "input": values.json_object("--input", options.input) | values.pairs(options.pairs, "Input"),
        "context": context,
        "script": options.script,
        "args": [os.fsencode(word).decode(errors="replace") for word in options.rest],
        "stdin": values.content("--stdin", options.stdin) if options.stdin else None,
        "env": values.variables(options.env),
        "packages": options.packages,
        "allow_hosts": options.allow_host,
        "profile": options.profile,
        "limits": values.pairs(options.limit, "A limit"),
    }


def _model(options: argparse.Namespace) -> Json:
    """The key comes from a file or a variable: an argument would show in `ps`."""
    connection = values.yaml_object("--llm", options.llm) if options.llm else {}
    flags = {"base_url": options.llm_url, "model": options.llm_model, "provider": options.llm_provider}
    if name := options.llm_key_env:
        if name not in os.environ:  # it isn't quoted: it may be the key itself, given by mistake
            raise Stop("--llm-key-env takes the name of a variable that is set.")
        flags["api_key"] = values.variables([name])[name]
    return connection | {key: value for key, value in flags.items() if value}


def _follow(stream: RunStream) -> bool:
    """Whether Ctrl-C came. The first one cancels the run and waits for its result; a second doesn't wait."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if interrupted or stream.run_id is None:
            raise KeyboardInterrupt
        interrupted = True
        stream.cancel()

    printer = EventPrinter()
    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        for event in stream:
            printer.show(event)
    finally:
        signal.signal(signal.SIGINT, previous)
        printer.finish()
    return interrupted


def _report(result: RunResult, *, whole: bool) -> None:
    for warning in result.warnings:
        say(f"warning: {one_line(warning)}")
    for artifact in result.artifacts:
        say(f"artifact: {one_line(result.workspace_dir or '')}/{artifact.path.replace(chr(10), '?')}")
    print_json(result if whole else result.envelope)


def _explain(found: Explanation, *, whole: bool) -> Exit:
    if whole or found.rejected:
        print_json(found if whole else found.envelope)
        return Exit.USAGE if found.rejected else Exit.OK
    sections = {
        "profile": [f"{found.profile}, with the {found.launcher} launcher"],
        "command": [" ".join(found.command)],
        "limits": [f"{key:10} {value:.10g}" for key, value in found.limits.items()],
        "mounts": found.mounts,
        "hosts": found.hosts,
        "variables": found.variables,
        "warnings": found.warnings,
    }
    for title, lines in sections.items():
        for number, line in enumerate(lines):
            print(f"{'' if number else title:10} {harmless(line)}")
    return Exit.OK
