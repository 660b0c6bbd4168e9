"""A read-only token, and the two steps that get round it."""

import json
from pathlib import Path

import pytest

from tests.batch.repo import BROKEN, FAULT_LINE
from tests.bot.workflow import fenced


@pytest.fixture(autouse=True)
def one_fault(workflow):
    workflow.push({"net.py": BROKEN})


@pytest.fixture
def saved(github, workflow, tmp_path):
    """The first step's file. The second step then has no checkout."""
    path = tmp_path / "review.json"
    assert workflow.run("--save", path).exit_code == 1
    assert github.writes == []
    workflow.checkout = tmp_path / "empty"
    workflow.checkout.mkdir()
    return path


def post(workflow, path, tamper=lambda review: None, event=None):
    review = json.loads(path.read_text())
    tamper(review)
    path.write_text(json.dumps(review))
    return workflow.run("--load", path, event=event or workflow.workflow_run_event())


def first_finding(review):
    return review["remarks"][0]["findings"][0]


def test_a_read_only_token_falls_back_to_annotations_and_the_step_summary(github, workflow):
    github.read_only = True
    result = workflow.run()
    assert result.exit_code == 1
    assert result.stdout.startswith(f"::error file=net.py,line={FAULT_LINE},")
    assert "x.device" in fenced(workflow.step_summary.read_text(), "diff")[0]
    assert len(github.writes) == 1


def test_the_second_step_posts_what_the_first_found(github, workflow, saved):
    assert post(workflow, saved).exit_code == 1
    assert "x.device" in fenced(github.inline[0]["body"], "suggestion")[0]
    assert "x.device" in fenced(github.summary, "diff")[0]


@pytest.mark.parametrize(
    "tamper",
    [
        lambda review: review.update(version=2),
        lambda review: review.update(number="7/../8"),
        lambda review: review.update(number=8),
        lambda review: review.update(head_sha="0" * 40),
        lambda review: review.update(patches=["x" * 10_000_000]),
        lambda review: review["remarks"][0].update(findings=[]),
        lambda review: first_finding(review).update(code="**@everyone**"),
        lambda review: first_finding(review).update(path="../../../other/repo"),
        lambda review: (fix := first_finding(review)["fix"]).update(
            cross_file_edits=[fix["edits"][0] | {"path": "../other.py"}]
        ),
    ],
)
def test_a_file_that_was_tampered_with_is_refused(github, workflow, saved, tamper):
    result = post(workflow, saved, tamper)
    assert (result.exit_code, result.stderr.count("\n"), github.writes) == (2, 1, [])


def test_a_review_saved_by_the_first_release_is_posted_whole(github, workflow, saved):
    stored = json.loads((Path(__file__).parents[1] / "engine/stored/review-1.json").read_text())
    stored["head_sha"] = github.details()["head"]["sha"]
    saved.write_text(json.dumps(stored))
    assert post(workflow, saved).exit_code == 1
    assert "x.device" in fenced(github.inline[0]["body"], "suggestion")[0]
    assert "x.device" in fenced(github.summary, "diff")[0]


def test_a_run_cannot_post_on_another_repositorys_pull_request(github, workflow, saved):
    event = workflow.workflow_run_event()
    event["workflow_run"]["head_repository"] = {"full_name": "stranger/models"}
    assert post(workflow, saved, event=event).exit_code == 2
    assert github.writes == []


def test_a_saved_review_of_an_older_head_is_dropped(github, workflow, saved):
    event = workflow.workflow_run_event()
    workflow.push({})
    assert post(workflow, saved, event=event).exit_code == 0
    assert github.writes == []


def test_a_saved_comment_outside_the_diff_is_not_posted(github, workflow, saved):
    post(workflow, saved, lambda review: review["remarks"][0]["anchor"].update(path="README"))
    assert [request.path.rpartition("/models")[2] for request in github.writes] == [
        "/issues/7/comments"
    ]


def test_saved_text_is_not_markup(github, workflow, saved):
    post(workflow, saved, lambda review: first_finding(review).update(message="<img> @team"))
    assert r"\<img\> `@team`" in github.summary


def test_the_second_step_never_analyses(workflow):
    result = workflow.run(event=workflow.workflow_run_event())
    assert result.exit_code == 2
    assert "pass --load" in result.stderr


def test_code_in_the_log_is_no_workflow_command(workflow):
    lines = '        """\n::error::a\n        ##[error]b"""\n        noise'
    workflow.push({"net.py": BROKEN.replace("        noise", lines, 1)})
    output = workflow.run("--dry-run").stdout
    assert ": :error::a" in output
    assert "##[" not in output
    assert not any(line.lstrip().startswith("::") for line in output.splitlines())
