"""instep predict"""

import argparse
from glob import glob
from pathlib import Path

from instep._base.errors import InputError
from instep._cli.data_flags import add_data_flags
from instep._cli.train_flags import given_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("data", nargs="+", metavar="DATA", help="series that end where the forecast begins")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help=".csv, .tsv or .parquet")
    parser.add_argument(
        "--interval", type=float, metavar="LEVEL", help="add bounds at this level, such as 0.9"
    )
    parser.add_argument("--runtime", default="torch", choices=["torch", "onnx", "onnx-fp16", "onnx-int8"])
    add_data_flags(parser)


def main(args: argparse.Namespace) -> None:
    from instep._data import write_table
    from instep._forecast.run import load

    run = load(args.run)
    if args.out.exists() and _is_among(args.out, [*args.data, *(run.result["config"].get("data") or [])]):
        raise InputError(f"--out {args.out} is the data itself, which would be lost. Choose another file.")
    reading = {name: value for name, value in given_settings(args).items() if name != "out"}
    table = run.predict(args.data, interval=args.interval, runtime=args.runtime, output="arrow", **reading)
    write_table(table, args.out)
    print(f"Wrote {len(table):,} rows to {args.out}")


def _is_among(file: Path, data: list[str]) -> bool:
    """Whether it is one of these files, or lies in one of these folders, or matches one of these globs."""
    places = [file, *file.absolute().parents]
    names = [str(Path(name).expanduser()) for name in data]
    found = [path for name in names for path in [name, *glob(name, recursive=True)]]  # noqa: PTH207
    return any(place.samefile(path) for path in found if Path(path).exists() for place in places)
