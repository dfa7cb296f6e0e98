"""A Python that finds an empty disk at a path, as a worker on another host would."""

import shlex
import shutil
import subprocess
import sys

import pytest


def python_without(folder, script):
    folder.mkdir(exist_ok=True)
    inside = f'mount -t tmpfs none {shlex.quote(str(folder))} && exec {shlex.quote(sys.executable)} "$@"'
    script.write_text(
        f'#!/bin/sh\nexec unshare --user --map-root-user --mount sh -c {shlex.quote(inside)} python "$@"\n'
    )
    script.chmod(0o700)
    if not shutil.which("unshare") or subprocess.run([script, "-c", ""], capture_output=True).returncode:
        pytest.skip("mount namespaces are not available")
    return str(script)
