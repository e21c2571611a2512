"""Calls a host that SKILL.md declares. Nothing here knows of the proxy: urllib finds it in the environment."""

import json
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import Request, urlopen


async def execute(input_data, runtime_context):
    title = quote(input_data["title"].replace(" ", "_"), safe="")
    url = f"https://{input_data.get('language', 'en')}.wikipedia.org/api/rest_v1/page/summary/{title}"
    try:
        with urlopen(Request(url, headers={"user-agent": "runnerd example skill"}), timeout=30) as response:
            page = json.load(response)
    except HTTPError as error:
        if error.code == 404:
            return {"error": "There is no such article.", "error_type": "recoverable", "need_param": "title"}
        return {"error": f"Wikipedia answered {error.code}."}
    except URLError as error:
        return {"error": str(error.reason)}
    return {"title": page["title"], "extract": page["extract"]}
