"""The baseline: the least that a host needs to run a handler in a child process, with no sandbox.

It only ever runs this repository's own handlers.
"""

import asyncio
import json
import sys

sys.path.insert(0, sys.argv[1])
import handler

input_data, context = json.loads(sys.argv[2])
context["progress"] = lambda *_: None
print(json.dumps({"success": True, "data": asyncio.run(handler.execute(input_data, context))}, default=str))
