"""What goes wrong between the bot and GitHub."""

import socket
import time

import pytest

from dpfix.bot.client import ATTEMPTS
from tests.batch.repo import BROKEN, FAULT_LINE, model
from tests.bot.fake_github import TOKEN, FakeGitHub, Fault


@pytest.fixture(autouse=True)
def two_faults(workflow):
    workflow.push({"net.py": BROKEN + model("Second")})


def assert_one_line(result, text):
    assert result.exit_code == 2
    assert result.stderr.count("\n") == 1
    assert text in result.stderr


def assert_posted_once(github):
    assert len(github.reviews) == len(github.comments["issues"]) == 1
    assert len(github.inline) == 2


@pytest.mark.parametrize("after_effect", [True, False])
@pytest.mark.parametrize("path", ["/reviews", "/issues/7/comments"])
def test_a_502_on_a_post_leaves_exactly_one_copy(github, workflow, path, after_effect):
    github.faults = [Fault("POST", path, 502, after_effect=after_effect)]
    assert workflow.run().exit_code == 1
    assert_posted_once(github)


@pytest.mark.parametrize(("method", "path"), [("GET", "/files"), ("POST", "/reviews")])
@pytest.mark.parametrize("status", [503, 429])
def test_retries_are_bounded(github, workflow, method, path, status):
    github.faults = [Fault(method, path, status, times=99)]
    assert_one_line(workflow.run(), str(status))
    assert sum(request.status == status for request in github.requests) == ATTEMPTS


@pytest.mark.parametrize(
    ("status", "message", "headers", "wait"),
    [
        (429, "Slow down", {"Retry-After": "17"}, 17),
        (403, "Limit", {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1000040"}, 41),
        (403, "You have exceeded a secondary rate limit", {}, 60),
    ],
)
def test_rate_limits_are_waited_out(
    github, workflow, sleeps, monkeypatch, status, message, headers, wait
):
    monkeypatch.setattr(time, "time", lambda: 1_000_000.0)
    github.faults = [Fault("POST", "/reviews", status, message, headers)]
    workflow.run()
    assert wait in sleeps
    assert_posted_once(github)


def test_a_long_rate_limit_is_not_waited_out(github, workflow):
    github.faults = [Fault("GET", "/files", 403, headers={"Retry-After": "3000"})]
    assert_one_line(workflow.run(), "run again in 50 minutes")


def test_a_422_costs_only_the_comment_that_caused_it(github, workflow):
    github.refused_lines = {FAULT_LINE}
    assert workflow.run().exit_code == 1
    workflow.run()
    assert [comment["line"] for comment in github.inline] == [FAULT_LINE + 10]
    assert f"`net.py:{FAULT_LINE}`" in github.summary


def test_nothing_is_posted_for_a_head_that_has_moved(github, workflow):
    event = workflow.pull_request_event()
    workflow.push({"README": "Newer.\n"})
    result = workflow.run(event=event)
    assert (result.exit_code, github.writes) == (0, [])
    assert "newer commit" in result.stderr


@pytest.mark.parametrize("moment", ["/files", "/reviews"])
def test_nothing_is_posted_for_a_head_that_moves_during_the_run(github, workflow, moment):
    github.before_request = lambda request: request.path.endswith(moment) and workflow.push({})
    assert workflow.run().exit_code == 0
    assert github.comments == {"pulls": [], "issues": []}


def test_a_redirected_post_is_still_a_post(github, workflow):
    moved = {"Location": f"{github.url}/repos/example/models/pulls/7/reviews"}
    github.faults = [Fault("POST", "/reviews", 301, headers=moved)]
    workflow.run()
    assert_posted_once(github)


@pytest.mark.parametrize("way", ["redirect", "next page"])
def test_the_token_goes_to_no_other_origin(github, workflow, monkeypatch, way):
    with FakeGitHub(github.repo) as elsewhere:
        if way == "redirect":
            github.faults = [Fault("GET", "/files", 302, headers={"Location": elsewhere.url})]
        else:
            link = {"Link": f'<{elsewhere.url}>; rel="next"'}
            monkeypatch.setattr(github, "_page", lambda request, items: (200, items, link))
        assert_one_line(workflow.run(), "where the token must not go")
    assert elsewhere.requests == []


def test_a_token_that_the_server_echoes_is_not_printed(github, workflow):
    github.faults = [Fault("GET", "/files", 400, f"Cannot use {TOKEN}")]
    assert_one_line(workflow.run(), "Cannot use ***")


def test_an_unreachable_server_gets_one_line(workflow):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert_one_line(workflow.run(GITHUB_API_URL=url), f"cannot reach {url}")


def test_an_answer_of_the_wrong_shape_gets_one_line(github, workflow):
    github.faults = [Fault("GET", "/pulls/7", 200)]
    assert_one_line(workflow.run(), "is not GitHub's")


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"GITHUB_TOKEN": "expired"}, "rejected the token"),
        ({"GITHUB_TOKEN": f"{TOKEN}\nmore"}, "no token has"),
        ({"GITHUB_TOKEN": None}, "set GITHUB_TOKEN"),
        ({"GITHUB_API_URL": None}, "set GITHUB_API_URL"),
        ({"GITHUB_API_URL": "api/v3"}, "must look like"),
        ({"GITHUB_REPOSITORY": "models"}, "OWNER/NAME"),
        ({"GITHUB_REPOSITORY": "example/other"}, "404"),
        ({"GITHUB_EVENT_PATH": "missing.json"}, "cannot read the event"),
        ({"GITHUB_EVENT_PATH": "README"}, "is not a GitHub event"),
        ({"GITHUB_EVENT_PATH": None}, "pass --pr"),
    ],
)
def test_a_bad_environment_gets_one_line(workflow, variables, text):
    assert_one_line(workflow.run(**variables), text)
