"""The manual builds, and its examples work."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from instep._cli.main import build_parser, main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    return [text for language, text in fenced if language in languages]


def commands(page):
    """The words after `instep`, in each shell line that starts with it."""
    for text in blocks(page, "sh", "bash", "shell"):
        for line in text.replace("\\\n", " ").splitlines():
            if line.startswith("instep "):
                yield shlex.split(re.split(r" [|>] | && ", line)[0], comments=True)[1:]


def test_every_command_in_the_manual_parses_and_every_python_example_compiles():
    parser, checked = build_parser(), 0
    for page in PAGES:
        for words in commands(page):
            print(page.name, words)
            parser.parse_args(words)
            checked += 1
        for text in blocks(page, "python"):
            compile(text, page.name, "exec")
    assert checked > 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "docs/training.md"])
def test_the_first_pages_run_as_written(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in commands(ROOT / name):
        assert main(words) == 0, words
    for text in blocks(ROOT / name, "python"):
        exec(text, {})
    for text in blocks(ROOT / name, "toml"):
        Path("job.toml").write_text(text)
        assert main(["train", "--config", "job.toml", "--epochs", "1"]) == 0
    assert list(tmp_path.glob("runs/*/report.html"))


@pytest.mark.slow
def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"NO_COLOR": "1"}
    )
    assert done.returncode == 0, done.stderr
    assert "instep.train" in (tmp_path / "reference/index.html").read_text()
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md"):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (ROOT / target).exists(), f"{page.name} links to {target}"
