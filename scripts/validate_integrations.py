"""Holds dpfix's CI integrations against other people's definitions of them.

Run it from the repository's root, in the development environment. docs/ci.md says where to get the
schemas and the tools, none of which belong to this project.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jsonschema
import pytest
import yaml
from openapi_core import Config, OpenAPI
from openapi_core.testing import MockRequest

ROOT = Path(__file__).resolve().parents[1]
CARD = ROOT / "corpus/fix/card.py"


class RequestRecorder:
    """A pytest plugin that keeps every request that the bot's tests send to their server."""

    def __init__(self) -> None:
        self.requests: list[Any] = []

    def pytest_runtest_teardown(self, item: pytest.Function) -> None:
        if server := item.funcargs.get("github"):
            self.requests += server.requests  # type: ignore[attr-defined]


def check_requests(description: Path) -> str:
    recorder = RequestRecorder()
    if pytest.main(["-q", str(ROOT / "tests/bot")], plugins=[recorder]):
        sys.exit("the bot's tests fail")
    document = json.loads(description.read_bytes())
    document["servers"] = [{"url": "http://127.0.0.1/api/v3"}]
    api = OpenAPI.from_dict(document, config=Config(spec_validator_cls=None))
    distinct = {repr((r.method, r.path, r.query, r.body)): r for r in recorder.requests}
    for request in distinct.values():
        body = None if request.body is None else json.dumps(request.body).encode()
        api.validate_request(
            MockRequest(
                "http://127.0.0.1", request.method, request.path, args=request.query, data=body
            )
        )
    return f"{len(distinct)} distinct requests match OpenAPI {document['info']['version']}"


def check_sarif(schema: Path) -> str:
    command = [sys.executable, "-m", "dpfix", "--output-format", "sarif", "corpus", "missing.py"]
    log = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=False).stdout)
    jsonschema.validate(
        log, json.loads(schema.read_bytes()), format_checker=jsonschema.FormatChecker()
    )
    return f"SARIF with {len(log['runs'][0]['results'])} results matches the schema"


def check_workflows() -> str:
    """actionlint reads workflows only, so the action's steps are given to it as one."""
    with TemporaryDirectory() as folder:
        project = Path(folder)
        subprocess.run(["git", "init", "--quiet", folder], check=True)
        (project / "action.yml").write_bytes((ROOT / "action.yml").read_bytes())
        (project / ".github/workflows").mkdir(parents=True)
        workflows = dict(_workflows())
        for name, text in workflows.items():
            (project / ".github/workflows" / name).write_text(text)
        subprocess.run(["actionlint"], cwd=project, check=True)
    return f"actionlint passes {', '.join(workflows)}"


def _workflows() -> Iterator[tuple[str, str]]:
    for path in sorted(ROOT.glob("examples/github/*.yml")):
        # With a local action, actionlint also checks its inputs.
        yield path.name, path.read_text().replace("OWNER/dpfix@main", "./")
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    workflow = {
        "on": {
            "workflow_call": {"inputs": {name: {"type": "string"} for name in action["inputs"]}}
        },
        "jobs": {"action": {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}},
    }
    yield "action.yml", yaml.safe_dump(workflow)


def check_hook() -> str:
    with TemporaryDirectory() as folder:
        clone, project = Path(folder, "dpfix"), Path(folder, "project")
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        subprocess.run(["git", "init", "--quiet", project], check=True)
        (project / CARD.name).write_bytes(CARD.read_bytes())
        subprocess.run(["git", "add", "."], cwd=project, check=True)
        command = [sys.executable, "-m", "pre_commit", "try-repo", str(clone), "dpfix"]
        hook = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)
    if hook.returncode != 1 or "DPF101" not in hook.stdout:
        sys.exit(f"the hook did not report {CARD.name}:\n{hook.stdout}{hook.stderr}")
    return f"pre-commit installs the hook from a clone, and it reports {CARD.name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("openapi", type=Path, help="GitHub's api.github.com.json")
    parser.add_argument("sarif_schema", type=Path, help="OASIS's sarif-schema-2.1.0.json")
    arguments = parser.parse_args()
    print(check_workflows())
    print(check_sarif(arguments.sarif_schema))
    print(check_requests(arguments.openapi))
    print(check_hook())


if __name__ == "__main__":
    main()
