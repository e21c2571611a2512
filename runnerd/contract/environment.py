"""The variables that a run's context and request become."""

import re
from collections.abc import Collection, Sequence

import msgspec

from runnerd.contract.context import member_object
from runnerd.contract.messages import Json, RunRequest, SandboxOptions
from runnerd.contract.outcome import Rejected

# Linux's MAX_ARG_STRLEN: one argument, or one variable with its name, `=` and NUL.
MAX_STRING = 128 * 1024
# Half of what execve takes with the usual 8 MiB stack; the rest is left for the skill's own commands.
MAX_TOTAL = 2**20
MAX_VARIABLES = 256  # each is searched for in all that the skill prints
MAX_FURTHER_MODELS = 64

_MAX_CONTEXT_BYTES = MAX_STRING - len("SKILL_CONTEXT=\0")
_MAX_SECRETS = 32
_MAX_BYTES_OF_SECRETS = 32 * 1024  # the daemon keeps a dozen spellings of each
_MAX_HOSTS_OF_SECRETS = 64
_LONGEST_HOST = 1024
_SECRET = re.compile(r"[ -~]{6,8192}")  # a shorter one would be found all over an answer
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{0,11}|[A-Z]{1,12}")  # a longer or mixed one may be a random key
_CUSTOMARY_KEYS = ("lm-studio", "not-needed", "no-key", "sk-no-key-required")

# Their values are ordinary words, such as `production`. Variables that can carry a password among other things, such
# as HTTPS_PROXY and JAVA_TOOL_OPTIONS, don't belong here.
_SETTINGS = frozenset(
    {"TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC"}
    | {"LC_TIME", "LC_ADDRESS", "LC_IDENTIFICATION", "LC_MEASUREMENT", "LC_NAME", "LC_PAPER", "LC_TELEPHONE"}
    | {"NODE_ENV", "APP_ENV", "FLASK_ENV", "RACK_ENV", "RAILS_ENV", "MIX_ENV", "ENV", "ENVIRONMENT", "CI"}
    | {"ASPNETCORE_ENVIRONMENT", "DOTNET_ENVIRONMENT", "GIN_MODE", "DEBIAN_FRONTEND", "SOURCE_DATE_EPOCH"}
    | {"DEBUG", "LOG_LEVEL", "LOGLEVEL", "LOG_FORMAT", "RUST_LOG", "RUST_BACKTRACE", "NPM_CONFIG_LOGLEVEL"}
    | {"TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES", "SHELL", "EDITOR", "PAGER"}
    | {"PATH", "HOME", "TMPDIR", "TMP", "TEMP", "NODE_PATH", "JAVA_HOME", "LD_LIBRARY_PATH"}
    | {"XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"}
    | {"PYTHONPATH", "PYTHONIOENCODING", "PYTHONWARNINGS", "PYTHONHASHSEED", "MPLBACKEND", "QT_QPA_PLATFORM"}
    | {"AWS_REGION", "AWS_DEFAULT_REGION"}
)


def context_variable(context: Json) -> tuple[str, list[str]]:
    """Return `SKILL_CONTEXT`, with the largest values emptied until it fits, and a warning if any were."""
    whole = msgspec.json.encode(context)
    excess = len(whole) - _MAX_CONTEXT_BYTES
    if excess <= 0:
        return whole.decode(), []
    sizes = {key: len(msgspec.json.encode(value)) for key, value in context.items()}
    emptied: Json = {}
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0 and isinstance(context[key], str | list | dict):
            emptied[key] = type(context[key])()
            excess -= sizes[key] - len('""')
    if excess > 0:
        raise Rejected("invalid_context", "The context's top-level keys alone are larger than 128 KiB.")
    names = ", ".join(list(emptied)[:20])
    warning = (
        f"SKILL_CONTEXT can hold 128 KiB, so these values are empty in it: {names}. "
        "The file named by SKILL_CONTEXT_FILE has them."
    )
    return msgspec.json.encode(context | emptied).decode(), [warning]


def llm_variables(given_context: Json) -> dict[str, str]:
    """Return each scalar of `_llm_conn` as the variable `MYINC_LLM_<KEY>`, and its `models` joined by commas."""
    if not (connection := member_object(given_context, "_llm_conn")):
        return {}
    variables = {f"MYINC_LLM_{key.upper()}": _text(value) for key, value in llm_scalars(connection).items()}
    if models := further_models(connection):
        variables["MYINC_LLM_MODELS"] = ",".join(models)
    _check_strings("invalid_context", "_llm_conn", [f"{name}={value}" for name, value in variables.items()])
    return variables


def llm_scalars(connection: Json) -> Json:
    return {key: one for key, one in connection.items() if isinstance(one, str | int | float) and _NAME.fullmatch(key)}


def further_models(connection: Json) -> list[str]:
    """Return the `models` of `_llm_conn`. One name needs no list around it."""
    given = connection.get("models") or []
    names = [given] if isinstance(given, str) else given
    is_short_list = isinstance(names, list) and len(names) <= MAX_FURTHER_MODELS
    if not (is_short_list and all(isinstance(name, str) and 0 < len(name) <= 256 for name in names)):
        message = f"The models of _llm_conn must be a list of up to {MAX_FURTHER_MODELS} names of up to 256 characters."
        raise Rejected("invalid_context", message)
    return list(names)


def is_placeholder_key(key: str) -> bool:
    """Whether a model's key is a plain word such as `ollama` or `EMPTY`, which is given to a server that needs none."""
    return bool(_PLAIN_WORD.fullmatch(key)) or key.lower() in _CUSTOMARY_KEYS


def configured(names: Sequence[str], context: Json) -> dict[str, str]:
    """The values that `skill_configs` has for these names, under any letter case. Empty ones count as missing."""
    configs = member_object(context, "skill_configs")
    if not (names and configs):
        return {}
    folded = {key.upper(): value for key, value in configs.items()}
    found = {name: configs.get(name, folded.get(name.upper())) for name in names}
    variables = {name: _text(value) for name, value in found.items() if value is not None and value != ""}
    _check_strings("invalid_context", "skill_configs", [f"{name}={value}" for name, value in variables.items()])
    return variables


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def maskable(variables: dict[str, str]) -> list[str]:
    """Return the values of these variables, except those of well-known settings."""
    return [value for name, value in variables.items() if name not in _SETTINGS]


def check_request(request: RunRequest | SandboxOptions) -> None:
    check_command(request.args if isinstance(request, RunRequest) else [], request.env, request.plain_env)
    if request.secrets:
        _check_secrets(request)


def check_command(args: list[str], env: dict[str, str], plain_env: dict[str, str]) -> None:
    """Refuse arguments and variables that no program could be started with. Never quotes a value."""
    if not (args or env or plain_env):
        return
    strings = list(args)
    for param, variables in (("env", env), ("plain_env", plain_env)):
        _check_names(param, variables, MAX_VARIABLES)
        strings += [f"{name}={value}" for name, value in variables.items()]
    _check_strings("invalid_input", "args, env and plain_env" if plain_env else "args and env", strings)


def _check_names(param: str, names: Collection[str], most: int) -> None:
    if len(names) > most:
        raise Rejected("invalid_input", f"{param} can have {most} variables.")
    for name in names:
        if not _NAME.fullmatch(name):
            raise Rejected("invalid_input", f"A name in {param} may have only letters, digits and underscores.")
        if name.startswith("SKILL_"):
            raise Rejected("invalid_input", f"{param} can't set {name[:80]}: SKILL_* names are runnerd's own.")


def _check_secrets(request: RunRequest | SandboxOptions) -> None:
    _check_names("secrets", request.secrets, _MAX_SECRETS)
    _check_strings("invalid_input", "secrets", list(request.secrets))
    for name, secret in request.secrets.items():
        if name in request.env or name in request.plain_env:
            raise Rejected("invalid_input", f"{name[:80]} is in secrets, and also in env or plain_env. Give it once.")
        if not can_be_a_secret(secret.value):
            fault = "must be 6 to 8,192 printable ASCII characters, as a header can carry them"
            raise Rejected("invalid_input", f"The value of the secret {name[:80]} {fault}. Pass any other in env.")
        if not secret.hosts:
            raise Rejected("invalid_input", f"The secret {name[:80]} needs the hosts that may get it.")
    if sum(len(secret.value) for secret in request.secrets.values()) > _MAX_BYTES_OF_SECRETS:
        raise Rejected("invalid_input", "The values of secrets can have 32 KiB in all. Pass the others in env.")
    hosts = [host for secret in request.secrets.values() for host in secret.hosts]
    if len(hosts) > _MAX_HOSTS_OF_SECRETS or max(map(len, hosts)) > _LONGEST_HOST:
        raise Rejected(
            "invalid_input", f"secrets can have {_MAX_HOSTS_OF_SECRETS} hosts in all, each a host or host:port."
        )


def can_be_a_secret(value: str) -> bool:
    """White space around it doesn't count: a key from a file often ends in a line break."""
    return len(value) <= MAX_STRING and bool(_SECRET.fullmatch(value.strip()))


def _check_strings(reason: str, what: str, strings: list[str]) -> None:
    if any("\0" in string for string in strings):
        raise Rejected(reason, f"A value in {what} has a NUL character, which no program can be given.")
    sizes = [len(string.encode()) + 1 for string in strings]
    if max(sizes, default=0) > MAX_STRING or sum(sizes) + 8 * len(sizes) > MAX_TOTAL:
        raise Rejected(reason, f"Values in {what} can have 128 KiB each and 1 MiB in all. Use a file.")
