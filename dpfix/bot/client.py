"""HTTP for GitHub's REST API: paging, redirects, rate limits and bounded retries."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import TypeVar

import httpx

from dpfix.bot.errors import BotError, OutcomeUnknown, Refused, parse_json

ATTEMPTS = 4
_MAX_PAGES = 100
_MAX_REDIRECTS = 5
_TIMEOUT_SECONDS = 30
_MAX_WAIT_SECONDS = 300
_SECONDS_BETWEEN_WRITES = 1

_T = TypeVar("_T")


class Client:
    """Sends requests one at a time, and only to the origin of `api_url`."""

    def __init__(self, api_url: str, token: str) -> None:
        self._api = _parse_api_url(api_url)
        self._token = token
        self._has_written = False
        headers = {
            "Accept": "application/vnd.github+json",
            "User-Agent": "dpfix",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        if token:
            # The HTTP library quotes a header that it rejects, so check the token here.
            if not re.fullmatch(r"[!-~]+", token):
                raise BotError("GITHUB_TOKEN holds a space or another character that no token has")
            headers["Authorization"] = f"Bearer {token}"
        self._http = httpx.Client(headers=headers, timeout=_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, shape: type[_T]) -> _T:
        return _parse(self._request("GET", self._url(path)), shape)

    def get_all(self, path: str, shape: type[_T]) -> Iterator[_T]:
        """Yield the items of every page of a list."""
        url = self._url(path).copy_add_param("per_page", 100)
        for _ in range(_MAX_PAGES):
            response = self._request("GET", url)
            yield from _parse(response, list[shape])  # type: ignore[valid-type]
            if "next" not in response.links:
                return
            url = self._follow(response, response.links["next"]["url"])
        raise BotError(f"GET {url.path} has more than {_MAX_PAGES} pages")

    def write(self, method: str, path: str, body: Mapping[str, object] | None = None) -> None:
        """Send a change. A POST is not retried, as it could duplicate: it raises OutcomeUnknown."""
        if self._has_written:
            time.sleep(_SECONDS_BETWEEN_WRITES)
        self._has_written = True
        self._request(method, self._url(path), body)

    def _request(
        self, method: str, url: httpx.URL, body: Mapping[str, object] | None = None
    ) -> httpx.Response:
        for attempt in range(ATTEMPTS):
            try:
                response = self._send(method, url, body)
            except httpx.RequestError as error:
                cause = self._redact(str(error)) or type(error).__name__
                failure: BotError = OutcomeUnknown(f"cannot reach {self._api}: {cause}")
                wait = 2.0**attempt
            else:
                if response.is_success:
                    return response
                failure, wait = self._diagnose(response, attempt)
            if method == "POST" and isinstance(failure, OutcomeUnknown):
                break
            if attempt + 1 < ATTEMPTS:
                time.sleep(wait)
        raise failure

    def _diagnose(self, response: httpx.Response, attempt: int) -> tuple[BotError, float]:
        """Return a temporary failure and the seconds to wait for it, or raise a lasting one."""
        request, status = response.request, response.status_code
        detail = self._redact(_error_message(response))
        answer = f"GitHub answered {status} to {request.method} {request.url.path}: {detail}"
        if status == 401:
            raise BotError(f"GitHub rejected the token in GITHUB_TOKEN (401: {detail})")
        if response.is_server_error:
            return OutcomeUnknown(answer), 2.0**attempt
        wait = _rate_limit_wait(response, attempt)
        if wait is None:
            raise Refused(answer, status)
        if wait > _MAX_WAIT_SECONDS:
            raise BotError(f"GitHub's rate limit is used up; run again in {wait / 60:.0f} minutes")
        return BotError(f"still rate-limited after {ATTEMPTS} tries. {answer}"), wait

    def _send(
        self, method: str, url: httpx.URL, body: Mapping[str, object] | None
    ) -> httpx.Response:
        # Redirects are followed here because httpx would turn a redirected POST into a GET.
        for _ in range(_MAX_REDIRECTS):
            response = self._http.request(method, url, json=body)
            if not response.has_redirect_location:
                return response
            url = self._follow(response, response.headers["location"])
        raise BotError(f"{method} {url.path} is redirected more than {_MAX_REDIRECTS} times")

    def _follow(self, response: httpx.Response, link: str) -> httpx.URL:
        url = response.url.join(link)
        if (url.scheme, url.host, url.port) != (self._api.scheme, self._api.host, self._api.port):
            origin = f"{url.scheme}://{url.netloc.decode()}"
            raise BotError(f"{self._api} pointed to {origin}, where the token must not go")
        return url

    def _url(self, path: str) -> httpx.URL:
        # Appended, not joined: Enterprise Server's base ends in /api/v3.
        return httpx.URL(f"{self._api}{path}")

    def _redact(self, text: str) -> str:
        return text.replace(self._token, "***") if self._token else text


def _parse_api_url(api_url: str) -> httpx.URL:
    problem = "the API URL must look like https://HOST or https://HOST/api/v3"
    try:
        url = httpx.URL(api_url.rstrip("/"))
    except httpx.InvalidURL:
        raise BotError(problem) from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise BotError(problem)
    return url


def _parse(response: httpx.Response, shape: type[_T]) -> _T:
    complaint = f"the answer to GET {response.url.path} is not GitHub's"
    return parse_json(response.content, shape, complaint)


def _error_message(response: httpx.Response) -> str:
    try:
        body = response.json()
        message = str(body["message"])
    except (ValueError, TypeError, KeyError):
        return response.reason_phrase
    # `errors` holds strings or objects, depending on the endpoint.
    return f"{message} {json.dumps(body['errors'])}" if body.get("errors") else message


def _rate_limit_wait(response: httpx.Response, attempt: int) -> float | None:
    """Return the seconds to wait, as GitHub prescribes, or None if this is no rate limit."""
    if response.status_code not in (403, 429):
        return None
    headers = response.headers
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(float(reset) - time.time(), 0) + 1
    if response.status_code == 429 or re.search("rate limit|abuse", response.text, re.IGNORECASE):
        return 60.0 * (attempt + 1)
    return None
