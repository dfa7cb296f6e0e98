"""instep report RUN... [--out FILE] [--tensorboard]"""

import argparse
from pathlib import Path

from instep._base.errors import InputError
from instep._report import diagnose, write_report, write_tensorboard
from instep._report.record import read_runs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a folder that `instep train` wrote"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: RUN/report.html, or ./comparison.html for several runs",
    )
    parser.add_argument("--tensorboard", action="store_true", help="also write scalars into RUN/tensorboard")


def main(args: argparse.Namespace) -> None:
    runs = read_runs(args.runs)
    out = args.out or (runs[0].folder / "report.html" if len(runs) == 1 else Path("comparison.html"))
    if out.is_dir():
        out = out / "report.html"
    _refuse_foreign_file(out)
    write_report(args.runs, out)
    if len(runs) == 1:
        if runs[0].failure:
            print(runs[0].failure.get("message", ""))
        for sentence in diagnose(runs[0].result)["sentences"]:
            print(sentence)
    if args.tensorboard:
        for run in runs:
            print(f"TensorBoard scalars: {write_tensorboard(run.folder)}")
    print(f"Report: {out}")


def _refuse_foreign_file(out: Path) -> None:
    """An earlier report can be made again; anything else at that path cannot."""
    if not out.exists():
        return
    try:
        with out.open("rb") as file:
            start = file.read(1024) if out.is_file() else b"-"
    except OSError as error:
        raise InputError(f"{out} cannot be checked: {error.strerror}. Choose another --out.") from error
    if start and b'<meta name="generator" content="instep">' not in start:
        raise InputError(
            f"{out} exists and is not an instep report, so it is left alone. Choose another --out."
        )
