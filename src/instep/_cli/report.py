"""instep report RUN... [--out FILE] [--tensorboard]"""

import argparse
from pathlib import Path

from instep._report import diagnose, write_report, write_tensorboard
from instep._report.record import read_runs
from instep._runs import check_replaceable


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
    check_replaceable(out)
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
