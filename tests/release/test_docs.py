"""The manual builds and its examples work, as do those of every release. CONTRIBUTING.md has the rules."""

import os
import re
import subprocess
import sys

import pytest

from tests.release import manual, names
from tests.release.givens import Givens
from tests.release.manual import FENCED, PAGES, PROGRAMS, ROOT, examples
from tests.release.store import STORED

RELEASED = sorted(STORED.glob("*/manual/*.md"))
OTHER_PROGRAMS = (
    r"(?i)slurm|srun|sbatch|mpi(exec|run)|torchrun|horovod|proxytsprd|mlperf|mlpstorage|dlio|pip |nsys|docker"
)


def label(page):
    return page.stem if page in PAGES else f"{page.parents[1].name}-{page.stem}"


def programs(page):
    return [example for example in examples(page) if example.language in PROGRAMS and not example.reason]


def pages_to_run():
    """A release's page needs no run of its own while today's manual has all its programs."""
    today = {example for page in PAGES for example in programs(page)}
    return [*filter(programs, PAGES), *(page for page in RELEASED if not set(programs(page)) <= today)]


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_no_example_hides_from_the_tests(page):
    prose = FENCED.sub("", page.read_text())
    assert re.findall(r"\n\n {4,}(?![-*] |\d+\. )\S.*", prose) == [], "fence it, and give its language"
    assert "```" not in prose and "<!-- not run" not in prose
    for example in examples(page):
        assert example.language in (*PROGRAMS, "text", "json", "csv"), example.text
        if example.language == "text":
            assert not any(map(manual.instep_words, example.lines())), f"make it ```sh:\n{example.text}"


@pytest.mark.parametrize("page", [*PAGES, *RELEASED], ids=label)
def test_every_example_parses(page):
    for example in examples(page):
        manual.parse(example)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_to_run(), ids=label)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Givens() as givens:
        manual.run(programs(page), givens, as_written=page == ROOT / "README.md")


def test_every_flag_in_the_text_exists():
    known, unknown = {flag.split()[-1] for flag in names.flags()}, set()
    for page in PAGES:
        for paragraph in FENCED.sub("", page.read_text()).split("\n\n"):
            if not re.search(OTHER_PROGRAMS, f"{page.name} {paragraph}"):
                spans = re.findall(r"`((?:--|instep )[^`]*)`", paragraph)
                given = re.findall(r"(?<![\w-])--\w[\w-]*", " ".join(span.split(" -- ")[0] for span in spans))
                unknown |= {(page.name, flag) for flag in given if flag not in known}
    assert unknown == set()


@pytest.mark.slow
def test_every_name_and_flag_that_a_release_showed_exists():
    known = {*names.flags(), *(name for module in names.MODULES for name in names.names(module))}
    for shown in STORED.glob("*/manual/names.txt"):
        assert sorted(set(shown.read_text().splitlines()) - known) == []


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
