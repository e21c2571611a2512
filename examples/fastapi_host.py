"""A host that delegates a skill, relays its events to a browser, and serves one skill itself.

    runnerd serve --socket /tmp/runnerd.sock &
    RUNNERD_SOCKET=/tmp/runnerd.sock uvicorn examples.fastapi_host:app

Then open http://127.0.0.1:8000.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import HTMLResponse, StreamingResponse

from runnerd import AsyncClient, DaemonUnavailable, Event, RpcError

Json = dict[str, Any]

# In place of your sign-in and your tables.
SESSIONS = {"demo": {"org_id": "acme", "user_id": "ada", "actor_name": "Ada", "actor_title": "Manager"}}
INBOXES: dict[tuple[str, str], list[str]] = {}

app = FastAPI()
runnerd = AsyncClient()


def signed_in(authorization: Annotated[str, Header()] = "") -> Json:
    """Identity comes from the host's own session, and never from what the browser or a model sends."""
    if context := SESSIONS.get(authorization.removeprefix("Bearer ")):
        return context
    raise HTTPException(401)


async def send_message(input_data: Json, context: Json) -> Json:
    """A host skill. The context is the daemon's copy and can be trusted; the input is a skill's and can't."""
    if not isinstance(text := input_data.get("text"), str):
        return {
            "success": False,
            "error": "`text` must be a string.",
            "error_type": "recoverable",
            "need_param": "text",
        }
    INBOXES.setdefault((context["org_id"], context["user_id"]), []).append(text[:1000])
    return {"sent": True}


@app.post("/skills/{skill}")
async def run_skill(skill: str, input_data: Json, context: Annotated[Json, Depends(signed_in)]) -> StreamingResponse:
    return StreamingResponse(events(skill, input_data, context), media_type="text/event-stream")


async def events(skill: str, input_data: Json, context: Json) -> AsyncIterator[bytes]:
    unsent: asyncio.Queue[tuple[str, object]] = asyncio.Queue(1)  # so a slow browser slows the skill

    async def relay(event: Event) -> None:
        await unsent.put((event.type, event))

    async def run() -> None:
        try:
            result = await runnerd.run(
                skill, input=input_data, context=context, host_skills={"send_message": send_message}, on_event=relay
            )
            await unsent.put(("result", result.envelope))
        except (DaemonUnavailable, RpcError) as error:
            await unsent.put(("result", {"success": False, "error": str(error)}))

    task, kind = asyncio.create_task(run()), None
    try:
        while kind != "result":
            kind, value = await unsent.get()
            yield b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode(value))
    finally:
        task.cancel()  # if the browser has left, this cancels the run


@app.get("/messages")
async def messages(context: Annotated[Json, Depends(signed_in)]) -> list[str]:
    return INBOXES.get((context["org_id"], context["user_id"]), [])


@app.get("/", response_class=HTMLResponse)
async def page() -> str:
    """It uses fetch: an EventSource can't POST, and would run the skill again when it reconnects."""
    return """<!doctype html><title>runnerd</title><button>Approve 20</button><pre></pre>
<script>
document.querySelector("button").onclick = async () => {
  const headers = {"content-type": "application/json", authorization: "Bearer demo"};
  const response = await fetch("/skills/expense_notice", {method: "POST", headers, body: '{"amount": 20}'});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part; !(part = await reader.read()).done; ) document.querySelector("pre").append(part.value);
};
</script>"""
