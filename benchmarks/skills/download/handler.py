import http.client
import os


async def execute(input_data, runtime_context):
    proxy = http.client.HTTPConnection(os.environ["HTTP_PROXY"].split("/")[2])
    proxy.request("GET", input_data["url"])
    response = proxy.getresponse()
    return sum(map(len, iter(lambda: response.read(2**20), b"")))
