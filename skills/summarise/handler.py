"""Streams a completion. The URL is runnerd's gateway and the key a token; an SDK would take the same two."""

import json
import os
from urllib.error import HTTPError
from urllib.request import Request, urlopen


async def execute(input_data, runtime_context):
    if "MYINC_LLM_BASE_URL" not in os.environ:
        return {"error": "This run has no model: the context needs _llm_conn.", "error_type": "config"}
    prompt = f"Summarise this in at most {input_data.get('sentences', 3)} sentences.\n\n{input_data['text']}"
    pieces = []
    try:
        with urlopen(completion(prompt)) as response:
            for line in response:
                if line.startswith(b"data:") and b"{" in line:
                    event = json.loads(line[5:])
                    if event.get("error"):
                        return {"error": event["error"]}
                    pieces.append(text_of(event))
                    print(pieces[-1], end="")  # the host sees it as it comes
    except HTTPError as error:
        return {"error": f"The model answered {error.code}: {error.read(500).decode(errors='replace')}"}
    return {"summary": "".join(pieces)}


def completion(prompt):
    url, key = os.environ["MYINC_LLM_BASE_URL"], os.environ["MYINC_LLM_API_KEY"]
    body = {
        "model": os.environ.get("MYINC_LLM_MODEL"),
        "stream": True,
        "messages": [{"role": "user", "content": prompt}],
    }
    if os.environ.get("MYINC_LLM_PROVIDER", "").lower() == "anthropic":
        url += "/messages" if url.endswith("/v1") else "/v1/messages"
        headers = {"x-api-key": key, "anthropic-version": "2023-06-01"}
        body["max_tokens"] = 1024
    else:
        url += "/chat/completions"
        headers = {"authorization": f"Bearer {key}"}
    return Request(url, json.dumps(body).encode(), {"content-type": "application/json", **headers})


def text_of(event):
    delta = (event.get("choices") or [event])[0].get("delta") or {}
    return delta.get("content") or delta.get("text") or ""
