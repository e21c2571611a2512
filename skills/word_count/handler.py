"""The smallest kind of skill: what `execute` returns becomes the envelope's `data`."""

import re
from collections import Counter

CJK = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{CJK}]|[^\W{CJK}]+(?:['\u2019-][^\W{CJK}]+)*")


async def execute(input_data, runtime_context):
    text = input_data.get("text")
    if not isinstance(text, str):
        return {"error": "`text` must be a string.", "error_type": "recoverable", "need_param": "text"}
    words = WORD.findall(text.lower())
    return {
        "words": len(words),
        "lines": len(text.splitlines()),
        "characters": len(text),
        "commonest": dict(Counter(words).most_common(input_data.get("top", 3))),
    }
