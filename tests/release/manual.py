"""Read a page's examples, and run them as a reader would: in order, in one folder."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from dataclasses import dataclass
from pathlib import Path

from instep._cli.main import build_parser, main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(
    r"(?:^ *<!-- not run: (?P<reason>[^\n]+?) -->\n\s*?)?"
    r"^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)
PROGRAMS = ("sh", "python", "toml")
# Tests reach no other machine, and install nothing.
ELSEWHERE = (
    r"\b(?!file)\w+://|\s(-H|--hosts|--hostfile)[ =](?!localhost)|instep storage .*\s-s "
    r"|^(pip|make|sbatch|qsub) "
)
# Other tests cover size. What is parsed is still the command as written.
SMALLER = {
    "train": {"--ranks": 1, "--epochs": 1},
    "sweep": {"--ranks": 1, "--epochs": 1, "--repeats": 1},
    "run": {"-n": 2, "-np": 2, "--ranks": 2},
    "simulate": {"--scenarios": 10, "--rows": 300, "--months": 1},
}


@dataclass(frozen=True)
class Example:
    language: str
    text: str
    reason: str | None  # why it is not run
    file: str | None  # the name that it is saved under

    def markdown(self):
        mark = f"<!-- not run: {self.reason} -->\n" * bool(self.reason)
        return f"`{self.file}`:\n\n" * bool(self.file) + f"{mark}```{self.language}\n{self.text}```\n"

    def lines(self):
        lines = (line.strip() for line in self.text.replace("\\\n", " ").splitlines())
        return [line for line in lines if line and not line.startswith("#")]


def examples(page):
    source = page.read_text()
    for found in FENCED.finditer(source):
        text = textwrap.dedent(found["text"])
        names = re.findall(r"\A# ([\w/]+\.(?:py|toml))\b", text)
        if found["language"] == "toml":
            names = ["job.toml", *re.findall(r"\b(\w+\.toml)`", source[: found.start()]), *names]
        yield Example(found["language"], text, found["reason"], names[-1] if names else None)


def instep_words(line):
    """The words after `instep`, if the line is one call of it."""
    call = re.match(r"(?:\w+=\S+ +)*instep (.*)", re.split(r" [|>] | && ", line)[0])
    return call and shlex.split(call[1], comments=True)


def parse(example):
    if example.language == "python":
        compile(example.text, "example", "exec")
    elif example.language == "toml":
        tomllib.loads(example.text)
    elif example.language == "sh":
        subprocess.run(["bash", "-n"], input=example.text, text=True, check=True)
        for words in filter(None, map(instep_words, example.lines())):
            while words:
                try:
                    build_parser(words[:1]).parse_args(words)
                except SystemExit as end:
                    assert not end.code, f"instep {shlex.join(words)}"
                inner = words[words.index("--") + 1 :] if "--" in words else []
                words = inner[inner.index("instep") + 1 :] if "instep" in inner else None


def run(programs, givens, *, as_written=False):
    namespace = {"__name__": "__main__"}
    for example in programs:
        print(example.text)
        assert not re.search(ELSEWHERE, example.text, re.MULTILINE), "mark it: <!-- not run: REASON -->"
        if example.file:
            Path(example.file).write_text(example.text)
        if example.language == "sh":
            for line in example.lines():
                givens.make_files(line)
                _run_line(line, as_written)
        elif example.language == "toml":
            givens.make_files(example.text)
            is_workload = "dataset" in tomllib.loads(example.text)
            check = "storage configview -g h100 -w" if is_workload else "train --epochs 1 --config"
            _run_line(f"instep {check} {example.file}", as_written)
        elif not example.file:
            givens.make_files(example.text)
            givens.make_variables(example.text, namespace)
            exec(compile(example.text, "example", "exec"), namespace)
        else:
            compile(example.text, example.file, "exec")


def _run_line(line, as_written):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not line.startswith("instep ") or re.search(r"[|>$*]|&&", line.partition(" #")[0]):
        subprocess.run(["bash", "-eo", "pipefail", "-c", line], check=True, env=os.environ | {"PATH": path})
        return
    words = [sys.executable if word == "python" else word for word in instep_words(line)]
    words = words if as_written else _smaller(words)
    with contextlib.suppress(SystemExit) if "--help" in line else contextlib.nullcontext():
        assert main(words) == 0, line


def _smaller(words):
    for flag, most in SMALLER.get(words[0], {}).items():
        if flag in words[: words.index("--") if "--" in words else None]:
            place = words.index(flag) + 1
            words[place] = str(min(most, *map(int, words[place].split(","))))
    if words[0] == "sweep":  # Each of its runs is a process.
        words = [word.partition(",")[0] if re.fullmatch(r"[a-z]\w*(,\w+)+", word) else word for word in words]
    goes_on = "--resume" in words or words[1:2] == ["--out"]
    if words[0] in ("train", "sweep") and "--epochs" not in words and not goes_on:
        words += ["--epochs", "1"]
    return words
