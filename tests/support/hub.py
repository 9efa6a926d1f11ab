"""A Hugging Face Hub on loopback, which speaks the Git LFS protocol of `huggingface_hub`."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

WRITER, READER = "hf_writer", "hf_reader"
_REPO = r"(?P<repo>[^/]+/[^/]+?)"


class Refusal(Exception):
    """A status, and the Hub's error code."""


class Repository:
    def __init__(self, is_private):
        self.is_private, self.trees, self.branches = is_private, {}, {"main": []}
        self.commit("main", {".gitattributes": b"*.safetensors filter=lfs"})

    def commit(self, branch, changes):
        """A change to None deletes the file."""
        files = (self.files(branch) if self.branches[branch] else {}) | changes
        sha = hashlib.sha1(f"{id(self)} {len(self.trees)}".encode()).hexdigest()
        self.trees[sha] = {path: data for path, data in files.items() if data is not None}
        self.branches[branch].append(sha)
        return sha

    def resolve(self, revision):
        if (revision := unquote(revision or "main")) in self.branches:
            return self.branches[revision][-1]
        if revision not in self.trees:
            raise Refusal(404, "RevisionNotFound")
        return revision

    def files(self, revision="main"):
        return self.trees[self.resolve(revision)]


def _is_large(path):
    return path.endswith((".safetensors", ".bin", ".distcp"))


def _describe(path, data):
    blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    entry = {"type": "file", "path": path, "size": len(data), "oid": blob}
    return entry | ({"lfs": lfs} if _is_large(path) else {})


class Hub(ThreadingHTTPServer):
    """`before(method, path)` is called for each request, and may block or raise a `Refusal`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.objects, self.log, self.lock = {}, {}, [], threading.Lock()
        self.before = lambda method, path: None

    def add(self, name, files):
        self.repos[name] = Repository(is_private=False)
        return self.repos[name].commit("main", files)

    def handle_error(self, request, address):
        """A killed client is no fault of the Hub's."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, _, self.query = self.path.partition("?")
        self.body, self.extra = self.rfile.read(int(self.headers["Content-Length"] or 0)), {}
        try:
            self.server.before(self.command, path)
            status, reply = 200, self._route(path)
        except Refusal as refusal:
            status, code = refusal.args
            reply, self.extra = {"error": code}, {"X-Error-Code": code}
        self.server.log.append((self.command, path))
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(206 if "Content-Range" in self.extra else status)
        for key, value in (self.extra | {"Content-Length": len(data)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_HEAD = do_POST = do_PUT = do_GET

    def _route(self, path):
        routes = {
            "/api/repos/create": self._create,
            "/api/validate-yaml": dict,
            "/objects/(?P<oid>.*)": self._receive,
            rf"/api/models/{_REPO}(/revision/(?P<revision>.*))?": self._info,
            rf"/api/models/{_REPO}/tree/(?P<revision>[^/]*)/?(?P<folder>.*)": self._tree,
            rf"/api/models/{_REPO}/paths-info/(?P<revision>.*)": self._paths,
            rf"/api/models/{_REPO}/commits/(?P<branch>.*)": self._history,
            rf"/api/models/{_REPO}/branch/(?P<branch>.*)": self._branch,
            rf"/api/models/{_REPO}/preupload/(?P<revision>.*)": self._preupload,
            rf"/api/models/{_REPO}/commit/(?P<branch>.*)": self._commit,
            rf"/{_REPO}\.git/info/lfs/objects/batch": self._batch,
            rf"/{_REPO}/resolve/(?P<revision>[^/]*)/(?P<path>.*)": self._download,
        }
        for pattern, answer in routes.items():
            if found := re.fullmatch(pattern, path):
                given = found.groupdict()
                with self.server.lock:
                    return answer(
                        **given | ({"repo": self._find(given["repo"])} if "repo" in given else {})
                    )
        raise Refusal(404, "NotFound")

    def _find(self, name):
        repo = self.server.repos.get(name)
        if repo is None or (repo.is_private and not self.headers["Authorization"]):
            raise Refusal(404, "RepoNotFound")
        self.name = name
        return repo

    def _require_writer(self):
        if self.headers["Authorization"] != f"Bearer {WRITER}":
            raise Refusal(403, "Forbidden")

    def _create(self):
        self._require_writer()
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        is_private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repos.setdefault(name, Repository(is_private))
        return {"url": f"{self.server.url}/{name}"}

    def _info(self, repo, revision):
        files = [{"rfilename": path} for path in repo.files(revision)]
        return {"id": self.name, "sha": repo.resolve(revision), "siblings": files}

    def _tree(self, repo, revision, folder):
        prefix = f"{unquote(folder)}/".lstrip("/")
        is_deep = "recursive=true" in self.query.lower()
        files = {p: data for p, data in repo.files(revision).items() if p.startswith(prefix)}
        if not files:
            raise Refusal(404, "EntryNotFound")
        return [_describe(p, d) for p, d in files.items() if is_deep or "/" not in p[len(prefix) :]]

    def _paths(self, repo, revision):
        files, wanted = repo.files(revision), parse_qs(self.body.decode())["paths"]
        return [_describe(path, files[path]) for path in wanted if path in files]

    def _history(self, repo, branch):
        about = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        return [about | {"id": sha} for sha in reversed(repo.branches[branch])]

    def _branch(self, repo, branch):
        self._require_writer()
        start = repo.resolve(json.loads(self.body).get("startingPoint"))
        repo.branches.setdefault(unquote(branch), [start])
        return {}

    def _preupload(self, repo, revision):
        self._require_writer()
        ignored = repo.files(revision).get(".gitignore", b"").decode().split()
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if _is_large(path) else "regular" for path in paths}
        return {
            "files": [
                {"path": p, "uploadMode": modes[p], "shouldIgnore": p in ignored} for p in paths
            ]
        }

    def _batch(self, repo):
        self._require_writer()
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.objects:
                each["actions"] = {"upload": {"href": f"{self.server.url}/objects/{each['oid']}"}}
        return {"objects": objects}

    def _receive(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "BadDigest")
        self.server.objects[oid] = self.body
        return {}

    def _commit(self, repo, branch):
        self._require_writer()
        header, *items = map(json.loads, self.body.splitlines())
        head, changes = repo.resolve(branch), {}
        if header["value"].get("parentCommit", head) != head:
            raise Refusal(412, "PreconditionFailed")
        for kind, file in ((item["key"], item["value"]) for item in items):
            if kind == "lfsFile" and file["oid"] not in self.server.objects:
                raise Refusal(400, "LfsObjectMissing")
            content = base64.b64decode(file["content"]) if kind == "file" else None
            changes[file["path"]] = self.server.objects.get(file.get("oid"), content)
        sha = repo.commit(unquote(branch), changes)
        return {"commitOid": sha, "commitUrl": f"{self.server.url}/{self.name}/commit/{sha}"}

    def _download(self, repo, revision, path):
        if (data := repo.files(revision).get(path := unquote(path))) is None:
            raise Refusal(404, "EntryNotFound")
        entry = _describe(path, data)
        self.extra = {
            "X-Repo-Commit": repo.resolve(revision),
            "ETag": entry.get("lfs", entry)["oid"],
        }
        if found := re.fullmatch("bytes=([0-9]+)-([0-9]*)", self.headers["Range"] or ""):
            first, last = int(found[1]), int(found[2] or len(data) - 1)
            self.extra["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return data[first : last + 1]
        return data


@contextmanager
def running_hub(home):
    """Yields the Hub, with the `environment` in which a client uses it and the folder `home`."""
    hub = Hub()
    hub.environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": WRITER}
    hub.environment |= {"HF_HUB_CACHE": f"{home}/hub", "HF_ASSETS_CACHE": f"{home}/assets"}
    hub.environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        with suppress(OSError):
            hub.socket.close()
