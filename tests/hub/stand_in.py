"""A stand-in for the hub's upload API and its Xet storage on the loopback interface, which can be told to fail."""

import base64
import hashlib
import json
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_onlyForTheStandIn"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private = None  # the one repo does not exist yet
        self.branches, self.blobs = {"main": {}}, {}
        self.xet_shards = []  # each lists the hashes of the files that Xet has stored
        self.requests = []
        self.faults = []  # (part of a path, a status or "drop"), each used once

    def has_xet_file(self, sha256):
        """A shard holds a hash as four little-endian words."""
        stored = b"".join(bytes.fromhex(sha256[i : i + 16])[::-1] for i in range(0, 64, 16))
        return any(stored in shard for shard in self.xet_shards)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def respond(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(self.path)
        authorization = self.headers.get("Authorization")
        if fault := next((fault for fault in hub.faults if fault[0] in self.path), None):
            hub.faults.remove(fault)
            if fault[1] == "drop":
                return
            status, answer = fault[1], {"error": "the stand-in failed"}
        elif self.command != "PUT" and authorization != f"Bearer {TOKEN}":
            status, answer = 401, {"error": f"unknown credentials {authorization}"}
        elif re.match(r"/v\d+/(?!xorbs/)", self.path) and self.path != "/v1/shards":  # Xet can do without the rest
            status, answer = 404, {}
        else:
            status, answer = 200, self.answer(hub, body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if "/xet-write-token/" in self.path and status == 200:
            for header, key in [("Cas-Url", "casUrl"), ("Access-Token", "accessToken"), ("Token-Expiration", "exp")]:
                self.send_header(f"X-Xet-{header}", answer[key])
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = respond

    def answer(self, hub, body):
        path, _, query = self.path.partition("?")
        if self.command == "PUT":
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return {}
        if "/xet-write-token/" in path:
            return {"casUrl": hub.url, "accessToken": TOKEN, "exp": int(time.time()) + 3600}
        if "/xorbs/" in path:
            return {"was_inserted": True}
        if path.endswith("/shards"):
            hub.xet_shards.append(body)
            return {"result": 1}
        if path == "/api/repos/create":
            wish = json.loads(body)
            if hub.private is None:
                hub.private = wish.get("visibility") == "private" or wish.get("private", False)
            return {"url": f"{hub.url}/{wish['organization']}/{wish['name']}"}
        if path.endswith("/lfs/objects/batch"):
            wanted = {"actions": {"upload": {"href": f"{hub.url}/blob"}}}
            wish = json.loads(body)
            objects = [o | ({} if o["oid"] in hub.blobs else wanted) for o in wish["objects"]]
            return {"objects": objects, "transfer": "xet" if "xet" in wish["transfers"] else "basic"}
        if path == "/api/validate-yaml":
            return {}
        repo, action, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*)/?(.*)", path).groups()
        if action == "branch":
            hub.branches.setdefault(branch, dict(hub.branches["main"]))
        elif action == "tree":
            return [{"type": "file", "path": name, "size": 0, "oid": "0"} for name in hub.branches[branch]]
        elif action == "preupload":
            modes = {
                f["path"]: "lfs" if "safetensors" in f["path"][-11:] else "regular" for f in json.loads(body)["files"]
            }
            return {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        elif action == "commit":
            files = dict(hub.branches[branch])
            for line in map(json.loads, body.splitlines()[1:]):
                kind, value = line["key"], line["value"]
                if kind == "deletedFile":
                    del files[value["path"]]
                elif kind == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif hub.has_xet_file(value["oid"]):
                    files[value["path"]] = value["oid"]
                else:
                    files[value["path"]] = hub.blobs[value["oid"]]
            hub.branches["refs/pr/1" if "create_pr" in query else branch] = files
            url = f"{hub.url}/{repo}"
            return {"commitUrl": f"{url}/commit/1", "commitOid": "1" * 40, "pullRequestUrl": f"{url}/discussions/1"}
        return {"id": repo, "private": hub.private}
