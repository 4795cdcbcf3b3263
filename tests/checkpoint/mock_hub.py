"""A hub on loopback that answers as huggingface.co does, with faults on demand."""

import hashlib
import json
import ssl
import threading
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "owner/model"

Request = namedtuple("Request", "server method path headers")


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".gguf"))


def etag_of(name, content):
    if is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, headers=(), body=b"", cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])
        self.close_connection = cut is not None

    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        hub.requests.append(Request(self.server.role, self.command, path, self.headers))
        parts = [unquote(part) for part in path.split("/")[1:]]
        if hub.silent:
            hub.closing.wait()
        elif hub.refusal:
            self.answer(*hub.refusal)
        elif parts[0] == "content":
            self.send_content(parts[1], "/".join(parts[2:]))
        elif parts[:3] == ["api", "models", "owner"] and parts[3] == "model":
            self.send_listing(parts[4], parts[5])
        elif parts[:3] == ["owner", "model", "resolve"]:
            self.send_redirect(parts[3], "/".join(parts[4:]))
        else:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def send_listing(self, kind, revision):
        hub = self.server.hub
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            return
        files = hub.commits[commit]
        if kind == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": etag_of(name, content)}
                for name, content in files.items()
            ]
        else:
            listing = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self.answer(200, body=json.dumps(listing).encode())

    def send_redirect(self, revision, name):
        hub = self.server.hub
        commit = hub.refs.get(revision, revision)
        content = hub.commits[commit].get(name)
        headers = {"X-Repo-Commit": commit, "Location": f"/content/{commit}/{name}"}
        if content is None:
            self.answer(404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        elif is_large(name):
            headers["Location"] = hub.storage + headers["Location"]
            linked = {"X-Linked-Etag": f'"{hub.etag_of(name, content)}"', "X-Linked-Size": len(content)}
            self.answer(302, headers | linked | hub.claims, b"Found")
        else:
            self.answer(307, headers, b"Moved")

    def send_content(self, commit, name):
        hub = self.server.hub
        content = hub.commits[commit][name]
        etag = "storage-etag" if is_large(name) else hub.etag_of(name, content)
        headers = {"X-Repo-Commit": commit, "ETag": f'W/"{etag}"'}
        fault = hub.faults[name].pop(0) if self.command == "GET" and hub.faults[name] else None
        if isinstance(fault, int):
            self.answer(fault, body=b"an error page")
            return
        if fault == "corrupt":
            content = content[::-1]
        status = 200
        if "Range" in self.headers and fault != "ignore range":
            first = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
            status, content = 206, content[first:]
        self.answer(status, headers, content, len(content) // 2 if fault in ("cut", "stall") else None)
        if fault == "stall":
            hub.closing.wait()


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class MockHub:
    def __init__(self, certificate=None):
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.faults = defaultdict(list)  # by file, one for each GET: a status, or a word of send_content
        self.refusal = None  # a status and headers, for every request
        self.silent = False
        self.claims = {}  # headers that replace the true ones of a large file
        self.etag_of = etag_of
        self.closing = threading.Event()
        self.servers = []
        self.endpoint = self.start("hub", certificate)
        self.storage = self.start("storage", certificate)

    def start(self, role, certificate):
        server = Server(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.servers.append(server)
        return f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"

    def close(self):
        self.closing.set()
        while self.servers:
            server = self.servers.pop()
            server.shutdown()
            server.server_close()

    def publish(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[branch] = commit
        return commit

    def downloads(self, name=""):
        """The requests for the content of files whose names end so."""
        return [
            request
            for request in self.requests
            if request.method == "GET" and request.path.startswith("/content") and request.path.endswith(name)
        ]
