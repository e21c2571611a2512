"""The mix: what each run is asked to do, how it should end, and what its caller saw."""

import random
import re
from dataclasses import dataclass, field
from typing import Literal

from runnerd.contract.messages import Json

TOKEN = re.compile(r"token-[0-9a-f]{16}")
_ORGANISATIONS = 5


@dataclass(frozen=True)
class Kind:
    group: str
    share: int  # of 100
    act: str
    ending: tuple[str, str | None]
    limits: Json = field(default_factory=dict)
    caller: Literal["waits", "repeats", "cancels", "leaves", "stalls"] = "waits"


_OK, _CANCELLED = ("ok", None), ("killed", "cancelled")
KINDS = (
    Kind("good", 60, "return", _OK),
    Kind("good", 5, "return", _OK, caller="repeats"),
    Kind("crashing", 4, "raise", ("failed", "exception")),
    Kind("crashing", 4, "exit", ("failed", "exit_code")),
    Kind("crashing", 4, "segfault", ("failed", "signal")),
    Kind("over limit", 3, "wait", ("killed", "wall"), {"wall_sec": 0.2}),
    Kind("over limit", 1, "hoard", ("killed", "memory"), {"memory_mb": 32}),
    Kind("over limit", 1, "flood", ("killed", "output"), {"output_mb": 1}),
    Kind("cancelled", 9, "wait", _CANCELLED, caller="cancels"),
    Kind("abandoned", 6, "wait", _CANCELLED, caller="leaves"),
    Kind("abandoned", 3, "return", _OK, caller="leaves"),
)
STALLED = Kind("stalled", 0, "flood", _CANCELLED, caller="stalls")


@dataclass
class Order:
    kind: Kind
    token: str
    keyed: bool
    detached: bool
    fresh: bool = False
    marker: str | None = None  # names a process that the skill starts and never ends
    early: bool = False  # the caller cancels or leaves at the first event, when the run may still be queued

    user: int = 0
    amid_kills: bool = False
    run_id: str | None = None
    result: Json | None = None
    began: bool = False  # the skill's own output was seen
    busy: int = 0
    resent: int = 0

    @property
    def durable(self) -> bool:
        return self.keyed or self.detached

    @property
    def context(self) -> Json:
        return context_of(self.user)

    def params(self) -> Json:
        return {
            "skill": "act",
            "input": {"token": self.token, "act": self.kind.act, "marker": self.marker},
            "context": self.context,
            "limits": {"wall_sec": 60} | self.kind.limits,
            "launcher": "fresh" if self.fresh else None,
            "detach": self.detached,
            "idempotency_key": self.token if self.keyed else None,
        }

    def __str__(self) -> str:
        how = " ".join(name for name in ("keyed", "detached", "fresh") if getattr(self, name)) or "plain"
        return f"{self.token} ({how}, {self.kind.act}, the caller {self.kind.caller}, run {self.run_id})"


def context_of(user: int) -> Json:
    return {"org_id": f"org{user % _ORGANISATIONS}", "user_id": f"user{user}", "role_id": f"role{user}"}


class Mix:
    def __init__(self, seed: int | str, marker: str) -> None:
        self._random = random.Random(seed)
        self._marker = marker

    def draw(self) -> Order:
        (kind,) = self._random.choices(KINDS, [kind.share for kind in KINDS])
        keyed = self._one_in(2) or kind.caller == "repeats"
        # Whether an abandoned run is detached decides how it ends.
        detached = kind.ending == _OK if kind.caller == "leaves" else self._one_in(4)
        marker = self._marker if kind.ending != _OK or self._one_in(10) else None
        return Order(kind, self._token(), keyed, detached, self._one_in(50), marker, early=self._one_in(3))

    def stalled(self, *, keyed: bool) -> Order:
        return Order(STALLED, self._token(), keyed, detached=False, marker=self._marker)

    def _one_in(self, count: int) -> bool:
        return not self._random.randrange(count)

    def _token(self) -> str:
        return f"token-{self._random.getrandbits(64):016x}"
