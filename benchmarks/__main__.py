"""Run benchmarks and print their tables: python -m benchmarks [NAME ...] [--write]

A benchmark is a module `FOLDER/bench_NAME` with a function `run()` that yields `Figure`s. Its docstring's
first line is the heading, and the rest is the method. `--write` puts the section into docs/benchmarks.md.
"""

import argparse
import inspect
import os
import platform
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import ROOT, Unavailable
from instep._base.files import write_text

PAGE = ROOT / "docs/benchmarks.md"
FOLDERS = {
    path.stem.removeprefix("bench_"): path.parent.name for path in Path(__file__).parent.glob("*/bench_*.py")
}
NAMES = sorted(FOLDERS)
# On the page: forecasts and training, ranks, data, the other jobs, and measuring. Any other comes last.
ORDER = (
    *("scoreboard", "accuracy", "events", "modes", "pretrained", "many_series"),
    *("training", "two_ranks", "mlp", "engine", "stgcn", "release", "matrix"),
    *("footprint", "crowded", "serving"),
    *("faults", "overhead", "exact", "horovod", "reading", "formats", "loader", "spark", "dask", "storage"),
    *("accounting", "projection"),
)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    vectors = ", AVX-512" if "avx512f" in cpuinfo else ""
    return f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}{vectors}"


def measure(name: str) -> str:
    module = import_module(f"benchmarks.{FOLDERS[name]}.bench_{name}")
    heading, _, method = inspect.getdoc(module).partition("\n")
    columns = getattr(module, "COLUMNS", "Measured")
    rows = [f"| What | {columns} |", "|---" * (columns.count("|") + 2) + "|"]
    for figure in module.run():
        rows.append(f"| {figure.what} | {figure.measured} |")
        if figure.met is False:
            print(f"Short of its target ({figure.target}): {figure.what}", file=sys.stderr)
    command = f"`python -m benchmarks {name}`, on {machine()}."
    return "\n\n".join([f"## {heading.rstrip('.')}", "\n".join(rows), method.strip(), command]) + "\n"


def store(name: str, section: str) -> None:
    introduction, *parts = re.split(r"^<!-- (\w+) -->\n", PAGE.read_text(), flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True)) | {name: section}
    kept = [
        f"<!-- {key} -->\n{sections[key].strip()}\n"
        for key in dict.fromkeys([*ORDER, *NAMES])
        if key in sections
    ]
    write_text(PAGE, "\n".join([introduction.strip() + "\n", *kept]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    if len(args.names) != 1:
        # A process each, so that one benchmark's threads and imports do not touch the next.
        command = [sys.executable, "-m", "benchmarks", *["--write"] * args.write]
        return max(subprocess.call([*command, name], cwd=ROOT) != 0 for name in args.names or NAMES)
    try:
        section = measure(args.names[0])
    except Unavailable as reason:
        print(f"{args.names[0]} was not run: {reason}\n")
        return 0
    print(section)
    if args.write:
        store(args.names[0], section)
    return 0


if __name__ == "__main__":
    sys.exit(main())
