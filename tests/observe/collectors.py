"""OTLP receivers on loopback: real ones for either protocol, and broken ones."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"
PATH = "/own/path"  # nothing may be appended to it


def attributes(holder):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in holder.attributes}


class Collector(services.TraceServiceServicer):
    def __init__(self):
        self.endpoint, self.spans, self.services = None, [], set()
        self.is_called, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()

    def Export(self, request, context=None):
        self.is_called.set()
        self.may_answer.wait(120)
        for batch in request.resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()


@contextmanager
def run_collector(protocol):
    collector = Collector()
    with (_over_grpc if protocol == "grpc" else _over_http)(collector) as collector.endpoint:
        try:
            yield collector
        finally:
            collector.may_answer.set()


@contextmanager
def dead_endpoint():
    """A port that is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def _over_grpc(collector):
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads)
        services.add_TraceServiceServicer_to_server(collector, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


@contextmanager
def _over_http(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == PATH:
                collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200 if self.path == PATH else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{PATH}"
        finally:
            server.shutdown()
