"""TLS and an API key on the way to Temporal. The development server has neither, so a relay stands before it."""

import selectors
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

import hpack
import pytest
import trustme

from benchmarks.cluster.nodes import open_cluster
from tests.lab import PATIENCE, ROOT, data

pytestmark = pytest.mark.slow

API_KEY = "an-api-key-0123456789"
PREFACE, FRAME_HEAD, HEADERS = 24, 9, 1  # of HTTP/2: two sizes in bytes, and a type of frame


class Relay(socketserver.BaseRequestHandler):
    """Ends TLS, passes the bytes on, and keeps what the node has sent."""

    def handle(self):
        with (
            suppress(OSError),
            self.server.tls.wrap_socket(self.request, server_side=True) as node,
            socket.create_connection(self.server.target) as temporal,
            selectors.DefaultSelector() as selector,
        ):
            selector.register(node, selectors.EVENT_READ, temporal)
            selector.register(temporal, selectors.EVENT_READ, node)
            self.server.connections.append(sent := bytearray())
            while True:
                for key, _ in selector.select():
                    if not (chunk := key.fileobj.recv(2**16)):
                        return
                    if key.fileobj is node:
                        sent += chunk
                    key.data.sendall(chunk)


@contextmanager
def behind_tls(temporal, authority):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.tls.set_alpn_protocols(["h2"])
        authority.issue_cert("127.0.0.1").configure_cert(server.tls)
        server.target = temporal.address.split(":")
        server.address = f"127.0.0.1:{server.server_address[1]}"
        server.connections = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def requests_in(sent):
    """Yield the headers of each request on one HTTP/2 connection."""
    decoder, start = hpack.Decoder(), PREFACE
    while start < len(sent):
        end = start + FRAME_HEAD + int.from_bytes(sent[start : start + 3])
        if sent[start + 3] == HEADERS:
            yield dict(decoder.decode(bytes(sent[start + FRAME_HEAD : end])))
        start = end


def trusting(authority, folder):
    authority.cert_pem.write_to_path(folder / "roots.pem")
    return {"SSL_CERT_FILE": str(folder / "roots.pem")}


@pytest.mark.parametrize("with_key", [False, True])
def test_a_node_works_over_tls_and_sends_its_key_with_every_request(temporal, tmp_path, with_key):
    (key_file := tmp_path / "key").write_text(API_KEY + "\r\n", encoding="utf-8-sig")
    section = {"temporal_api_key_file": str(key_file)} if with_key else {"temporal_tls": True}
    with behind_tls(temporal, authority := trustme.CA()) as relay:
        options = {"cluster": section | {"temporal": relay.address}, "environ": trusting(authority, tmp_path)}
        with open_cluster(temporal, 1, skills=[ROOT / "skills"], **options) as cluster:
            node, context = cluster["a"], {"role_id": "r", "session_id": "s"}
            pending = node.client.run("word_count", input={"text": "a b"}, context=context, detach=True)
            assert data(node.client.get_run(pending.run_id, wait=PATIENCE))["words"] == 2
            assert API_KEY not in node.log_file.read_text()
    requests = [request for sent in relay.connections for request in requests_in(sent)]
    assert {request.get("authorization") for request in requests} == {f"Bearer {API_KEY}" if with_key else None}
    # Temporal Cloud finds the namespace by this header. The SDK's greeting is about no namespace.
    later = [request for request in requests if not request[":path"].endswith("/GetSystemInfo")]
    assert {request.get("temporal-namespace") for request in later} == {cluster.namespace}


def test_a_server_with_another_certificate_gets_no_key_and_the_node_says_why(temporal, tmp_path):
    (key_file := tmp_path / "key").write_text(API_KEY)
    with behind_tls(temporal, trustme.CA()) as relay, open_cluster(temporal, 0) as cluster:
        cluster.environ |= trusting(trustme.CA(), tmp_path)
        section = cluster.config["cluster"] | {"temporal": relay.address, "temporal_api_key_file": str(key_file)}
        with pytest.raises(RuntimeError, match="UnknownIssuer"):
            cluster.add(cluster=section).start()
    assert not relay.connections
