"""A loopback server for one pull request of a real git repository, as strict as GitHub.

It enforces what the OpenAPI description leaves out: hunks, body sizes, paging and permissions.
Its reading of diffs shares no code with dpfix.
"""

import base64
import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

TOKEN = "ghs_0123456789abcdefTESTTOKEN"
REPOSITORY = "example/models"
NUMBER = 7
MAX_BODY = 65_536
STATUSES = {"A": "added", "D": "removed", "M": "modified", "R": "renamed", "T": "changed"}


class Rejection(Exception):
    def __init__(self, status, message, errors=()):
        self.answer = status, {"message": message, "errors": list(errors)}, {}


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: dict | None
    status: int = 0


@dataclass
class Fault:
    """Replaces the answer to the next `times` requests that match."""

    method: str
    path: str
    status: int
    message: str = "Injected"
    headers: dict = field(default_factory=dict)
    times: int = 1
    after_effect: bool = False


class FakeGitHub:
    def __init__(self, repo):
        self.repo = repo
        self.login = "github-actions[bot]"
        self.read_only = False
        self.page_size = 100
        self.max_files = 3000
        self.without_patch = set()
        self.refused_lines = set()
        self.faults = []
        self.before_request = None
        self.requests = []
        self.reviews = []
        self.comments = {"pulls": [], "issues": []}
        self._ids = itertools.count(1000)
        self._server = HTTPServer(("127.0.0.1", 0), _Handler)
        self._server.github = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/api/v3"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def head(self):
        return self.repo.git("rev-parse", "feature")

    @property
    def inline(self):
        return self.comments["pulls"]

    @property
    def summary(self):
        (summary,) = [c for c in self.comments["issues"] if c["user"]["login"] == self.login]
        return summary["body"]

    @property
    def writes(self):
        return [request for request in self.requests if request.method != "GET"]

    def add_comment(self, kind, login, **fields):
        comment = {"id": next(self._ids), "user": {"login": login}, **fields}
        self.comments[kind].append(comment)
        return comment

    def details(self):
        return {
            "number": NUMBER,
            "html_url": f"https://github.example/{REPOSITORY}/pull/{NUMBER}",
            "changed_files": len(self._changes()),
            "head": {"sha": self.head, "repo": {"full_name": "fork/models"}},
            "base": {"sha": self.repo.git("rev-parse", "main"), "repo": {"full_name": REPOSITORY}},
        }

    def answer(self, request):
        self.requests.append(request)
        if self.before_request:
            self.before_request(request)
        for fault in self.faults:
            if fault.times and fault.method == request.method and request.path.endswith(fault.path):
                fault.times -= 1
                if fault.after_effect:
                    self._route(request)
                return fault.status, {"message": fault.message}, fault.headers
        try:
            return self._route(request)
        except Rejection as rejection:
            return rejection.answer

    def _route(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            raise Rejection(401, "Bad credentials")
        if request.method != "GET" and self.read_only:
            raise Rejection(403, "Resource not accessible by integration")
        repository = f"/api/v3/repos/{REPOSITORY}"
        routes = {
            "GET /api/v3/user": self._user,
            f"GET {repository}/pulls/{NUMBER}": lambda _: (200, self.details(), {}),
            f"GET {repository}/pulls/{NUMBER}/files": lambda r: self._page(r, self._files()),
            f"GET {repository}/compare/(\\w+)\\.\\.\\.(\\w+)": self._compare,
            f"GET {repository}/contents/(.+)": self._contents,
            f"GET {repository}/git/blobs/(\\w+)": self._blob,
            f"POST {repository}/pulls/{NUMBER}/reviews": self._review,
            f"GET {repository}/(pulls|issues)/{NUMBER}/comments": self._list_comments,
            f"POST {repository}/(pulls|issues)/{NUMBER}/comments": self._comment,
            f"PATCH {repository}/(pulls|issues)/comments/(\\d+)": self._edit,
            f"DELETE {repository}/(pulls|issues)/comments/(\\d+)": self._delete,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                return handler(request, *match.groups())
        raise Rejection(404, "Not Found")

    def _user(self, _):
        if self.login.endswith("[bot]"):
            raise Rejection(403, "Resource not accessible by integration")
        return 200, {"login": self.login}, {}

    def _changes(self):
        listing = self.repo.git("diff", "-z", "-M", "--name-status", "main...feature")
        fields = filter(None, listing.split("\0"))
        return [
            (status[0], [next(fields) for _ in range(2 if status[0] == "R" else 1)])
            for status in fields
        ]

    def _files(self):
        files = []
        for status, paths in self._changes()[: self.max_files]:
            entry = {"filename": paths[-1], "status": STATUSES[status]}
            if status == "R":
                entry["previous_filename"] = paths[0]
            diff = self.repo.git_bytes("diff", "-M", "main...feature", "--", *paths)
            _, start, hunks = diff.decode(errors="replace").partition("\n@@ ")
            entry["changes"] = len(re.findall(r"\n[-+]", hunks))
            if start and paths[-1] not in self.without_patch:
                entry["patch"] = "@@ " + hunks.removesuffix("\n")
            files.append(entry)
        return files

    def _compare(self, _, base, head):
        return 200, {"merge_base_commit": {"sha": self.repo.git("merge-base", base, head)}}, {}

    def _contents(self, request, path):
        sha = self.repo.git("rev-parse", f"{request.query['ref']}:{unquote(path)}")
        return 200, {"sha": sha}, {}

    def _blob(self, _, sha):
        content = base64.encodebytes(self.repo.git_bytes("cat-file", "blob", sha)).decode()
        return 200, {"content": content, "encoding": "base64"}, {}

    def _list_comments(self, request, kind):
        return self._page(request, self.comments[kind])

    def _page(self, request, items):
        size = min(int(request.query.get("per_page", 30)), self.page_size)
        page = int(request.query.get("page", 1))
        headers = {}
        if page * size < len(items):
            query = urlencode({**request.query, "page": page + 1})
            url = self.url.removesuffix("/api/v3") + request.path
            headers["Link"] = f'<{url}?{query}>; rel="next"'
        return 200, items[(page - 1) * size : page * size], headers

    def _review(self, request):
        review = request.body
        if review.get("event") != "COMMENT" or not review.get("body"):
            raise Rejection(422, "Unprocessable Entity", ["A review needs an event and a body"])
        self._check_size(review["body"])
        self._check_inline(review["commit_id"], review["comments"])
        self.reviews.append(review)
        for comment in review["comments"]:
            self.add_comment("pulls", self.login, **comment)
        return 200, {"id": next(self._ids)}, {}

    def _comment(self, request, kind):
        self._check_size(request.body["body"])
        if kind == "pulls":
            self._check_inline(request.body["commit_id"], [request.body])
        return 201, self.add_comment(kind, self.login, **request.body), {}

    def _edit(self, request, kind, comment_id):
        self._check_size(request.body["body"])
        comment = self._find(kind, comment_id)
        comment["body"] = request.body["body"]
        return 200, comment, {}

    def _delete(self, _, kind, comment_id):
        self.comments[kind].remove(self._find(kind, comment_id))
        return 204, None, {}

    def _find(self, kind, comment_id):
        for comment in self.comments[kind]:
            if comment["id"] == int(comment_id):
                return comment
        raise Rejection(404, "Not Found")

    def _check_size(self, body):
        if not 0 < len(body) <= MAX_BODY:
            raise Rejection(422, "Validation Failed", [{"field": "body", "code": "custom"}])

    def _check_inline(self, commit, comments):
        patches = {file["filename"]: file.get("patch", "") for file in self._files()}
        for comment in comments:
            self._check_size(comment["body"])
            last = comment["line"]
            first = comment.get("start_line", last)
            headers = re.findall(
                r"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", patches.get(comment["path"], ""), re.MULTILINE
            )
            hunks = [range(int(start), int(start) + int(size or 1)) for start, size in headers]
            if (
                commit != self.head
                or comment["side"] != "RIGHT"
                or last in self.refused_lines
                or ("start_line" in comment and (first >= last or comment["start_side"] != "RIGHT"))
                or not any(first in hunk and last in hunk for hunk in hunks)
            ):
                raise Rejection(422, "Unprocessable Entity", ["Line could not be resolved"])


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        url = urlsplit(self.path)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(
            self.command,
            url.path,
            dict(parse_qsl(url.query)),
            {name.lower(): value for name, value in self.headers.items()},
            json.loads(content) if content else None,
        )
        request.status, body, headers = self.server.github.answer(request)
        payload = b"" if body is None else json.dumps(body).encode()
        self.send_response(request.status)
        for name, value in {"Content-Length": len(payload), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        pass
