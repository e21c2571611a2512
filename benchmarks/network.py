"""The gateway's delay and the proxy's memory, against a server on loopback."""

import http.client
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks import measures
from benchmarks.contenders import run
from runnerd.testing import Daemon

CALLS = 100


class _Endpoint(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\ndata: {}\n\n")

    def do_GET(self) -> None:
        mib = int(self.path.rpartition("/")[2])
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % (mib * measures.MIB))
        for _ in range(mib):
            self.wfile.write(bytes(measures.MIB))


@contextmanager
def endpoint() -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Endpoint) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield server.server_address[1]
        finally:
            process.kill()


def first_byte_ms(daemon: Daemon, port: int) -> tuple[float, float]:
    """Medians through the gateway and without runnerd, each on a connection that is kept, as the SDKs keep theirs."""
    context = {"_llm_conn": {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "a-real-key", "model": "m"}}
    through, direct = [], []
    for _ in range(5):
        through += run(daemon.client, "first_byte", context=context, input={"calls": CALLS}).envelope["data"]
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for _ in range(CALLS):
            began = time.perf_counter()
            connection.request("POST", "/v1/chat/completions", b'{"model": "m"}')
            (response := connection.getresponse()).read(1)
            direct.append((time.perf_counter() - began) * 1000)
            response.read()
    return statistics.median(through), statistics.median(direct)


def download_growth_mb(daemon: Daemon, port: int, mib: int) -> float:
    options = {"input": {"url": f"http://127.0.0.1:{port}/{mib}"}, "allow_hosts": [f"127.0.0.1:{port}"]}

    def download() -> None:
        assert run(daemon.client, "download", **options).envelope["data"] == mib * measures.MIB

    return measures.growth_mb(daemon, download)
