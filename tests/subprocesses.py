"""Runs Python in a new process, for tests that depend on import-time or process-wide state."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 300


def run_python(*arguments, **environment_overrides):
    """Run the interpreter on this checkout, assert that it exits with status 0, and return its stdout."""
    import_paths = [str(REPOSITORY_ROOT / "src"), str(REPOSITORY_ROOT)]
    if inherited_path := os.environ.get("PYTHONPATH"):
        import_paths.append(inherited_path)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)} | environment_overrides
    process = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
