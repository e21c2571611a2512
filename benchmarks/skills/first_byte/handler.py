import http.client
import os
import time


async def execute(input_data, runtime_context):
    connection = http.client.HTTPConnection(os.environ["MYINC_LLM_BASE_URL"].split("/")[2])
    headers, times = {"x-api-key": os.environ["MYINC_LLM_API_KEY"]}, []
    for _ in range(input_data["calls"]):
        began = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", b'{"model": "m"}', headers)
        response = connection.getresponse()
        assert (response.read(1), response.status) == (b"d", 200)
        times.append((time.perf_counter() - began) * 1000)
        response.read()
    return times
