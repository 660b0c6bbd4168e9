"""What dpfix makes of one file, from a single run."""

from contextlib import chdir

from dpfix.engine.api import Settings, check


def outcome(workbench, content, name="case.py"):
    """Return each finding's code and safety, and the file's bytes after every fix."""
    path = workbench.write(name, content)
    with chdir(workbench.root):
        result = check(["."], Settings(unsafe_fixes=True))
    assert not result.skipped
    found = [(f.code, f.fix.safety if f.fix else "") for f in result.findings]
    fixed = next((file.patched for file in result.files if file.patch), path.read_bytes())
    path.unlink()
    return found, fixed
