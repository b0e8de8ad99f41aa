"""A stand-in for a FHIR server on loopback, with SMART, paging, history and bulk export."""

import json
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt

from tests.streams.ehr.kit import bundle, line

PAGE = 2


def now():
    return datetime.now(UTC).isoformat()


class StandIn(ThreadingHTTPServer):
    def __init__(self, jwks=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/r4"
        self.jwks, self.token, self.assertions = jwks, None, []
        self.resources, self.deleted, self.requests = {}, {}, []
        self.scripted = []
        """Each a part of a path, and the status, headers and body that the next such request gets."""
        self.manifest = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def put(self, *resources, at=None):
        for each in resources:
            self.resources[f"{each['resourceType']}/{each['id']}"] = each | {
                "meta": {"lastUpdated": at or now()}
            }

    def delete(self, name):
        del self.resources[name]
        self.deleted[name] = {"request": {"method": "DELETE", "url": name}}

    def asked(self, part):
        return [each for each in self.requests if part in each[0]]

    def changed(self, kind, since):
        found = (each for name, each in self.resources.items() if name.startswith(kind))
        return [each for each in found if each["meta"]["lastUpdated"] > since]

    def answer(self, method, path, query, headers):
        if path == ".well-known/smart-configuration":
            return 200, {}, {"token_endpoint": f"{self.url}/token", "capabilities": ["permission-v2"]}
        if path == "token":
            return self._grant(query)
        if self.jwks and not path.startswith("open/") and headers["Authorization"] != f"Bearer {self.token}":
            return 401, {}, {}
        if path == "metadata":
            return 200, {}, {"resourceType": "CapabilityStatement", "fhirVersion": "4.0.1"}
        if path.endswith("$export"):
            assert headers["Prefer"] == "respond-async"
            self._job = {
                kind: self.changed(kind, query.get("_since", "")) for kind in query["_type"].split(",")
            }
            return 202, {"Content-Location": f"{self.url}/job"}, {}
        if path == "job":
            files = [{"type": kind, "url": f"{self.url}/file/{kind}"} for kind in self._job]
            done = {"transactionTime": now(), "requiresAccessToken": True, "output": files, "error": []}
            return 200, {}, done | {"deleted": [{"url": f"{self.url}/file/deleted"}]} | self.manifest
        if "file/" in path:
            gone = [bundle([], "transaction", entry=[each]) for each in self.deleted.values()]
            return 200, {}, b"".join(map(line, self._job.get(path.rpartition("/")[2], gone)))
        if path.endswith("_history"):
            return 200, {}, bundle([], "history", entry=list(self.deleted.values()))
        if "/" in path:
            return (200, {}, self.resources[path]) if path in self.resources else (404, {}, {})
        found, start = self.changed(path, query.get("_lastUpdated", "")[2:]), int(query.get("at", 0))
        more = [{"relation": "next", "url": f"{path}?{urlencode(query | {'at': start + PAGE})}"}]
        return 200, {}, bundle(found[start : start + PAGE], link=more * (start < len(found)))

    def _grant(self, form):
        assertion = form["client_assertion"]
        try:
            key = jwt.PyJWKSet.from_dict(self.jwks)[jwt.get_unverified_header(assertion)["kid"]]
            claims = jwt.decode(
                assertion, key, ["RS384", "ES384"], audience=f"{self.url}/token", issuer="node"
            )
        except (KeyError, jwt.PyJWTError):
            return 400, {}, {"error": "invalid_client"}
        assert form["grant_type"] == "client_credentials" and "system/Encounter.rs" in form["scope"]
        assert form["client_assertion_type"] == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
        assert (
            claims["sub"] == "node"
            and claims["exp"] < time.time() + 300
            and claims["jti"] not in self.assertions
        )
        self.assertions.append(claims["jti"])
        self.token = f"token{len(self.assertions)}"
        return 200, {}, {"access_token": self.token, "expires_in": 300}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(
            parse_qsl(url.query or self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        )
        server.requests.append((f"{self.command} {self.path}", self.headers, time.monotonic()))
        if script := next((each for each in server.scripted if each[0] in self.path), None):
            server.scripted.remove(script)
        status, headers, body = (
            script[1:] if script else server.answer(self.command, url.path[4:], query, self.headers)
        )
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass
