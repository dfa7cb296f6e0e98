"""instep predict"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep._base.errors import InputError
from instep._base.logs import withheld
from instep._cli.data_flags import add_data_flags
from instep._cli.train_flags import add_trust_flag, given_reading

if TYPE_CHECKING:
    from instep._forecast.run import Run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("data", nargs="+", metavar="DATA", help="series that end where the forecast begins")
    add_forecast_flags(parser)
    parser.add_argument("--quantiles", metavar="A,B", help="add these, such as 0.1,0.5,0.9")
    parser.add_argument("--horizon", metavar="N", help="rows, or a span such as 48h (default: the run's)")
    parser.add_argument(
        "--runtime", default="auto", choices=["auto", "torch", "onnx", "onnx-fp16", "onnx-int8"]
    )
    add_trust_flag(parser)
    add_data_flags(parser)


def add_forecast_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", dest="file", type=Path, metavar="FILE", help=".csv, .tsv, .parquet or .nc")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw it too: .png, .svg or .pdf")
    parser.add_argument("--future", nargs="+", metavar="FILE", help="the known inputs, by series and time")
    parser.add_argument(
        "--interval", type=float, metavar="LEVEL", help="add bounds at this level, such as 0.9"
    )
    parser.add_argument(
        "--keep-readings", action="store_true", help="believe even a reading far outside its forecast"
    )


def main(args: argparse.Namespace) -> None:
    from instep._forecast.run import load

    run = load(args.run, trust_code=args.trust_code)
    check_files(args, [args.data, args.future, run.result["config"].get("data")])
    asked = {name: getattr(args, name) for name in ("data", "future", "quantiles", "horizon", "runtime")}
    write_files(args, run, **asked, reading=given_reading(args))


def check_files(args: argparse.Namespace, sources: list[Any]) -> None:
    from instep._forecast.serve.output import check_destination
    from instep._forecast.serve.pictures import check_picture

    if not args.file and not args.plot:
        raise InputError("the forecast has nowhere to go. Give --out FILE, --plot FILE or both.")
    if args.file:
        check_destination(args.file, sources)
    if args.plot:
        check_picture(args.plot, sources)


def write_files(args: argparse.Namespace, run: "Run", data: Any, **asked: Any) -> None:
    from instep._forecast.serve import prediction
    from instep._forecast.serve.output import write_prediction
    from instep._forecast.serve.pictures import write_picture

    asked |= {name: getattr(args, name) for name in ("interval", "keep_readings")}
    if args.file:
        rows = write_prediction(prediction.predict(run._model, data, **asked), args.file)
        print(f"Wrote {rows:,} rows to {args.file}")
    if args.plot:
        with ExitStack() as said_above:
            for module in (prediction.__name__, "instep._data.reading") if args.file else ():
                said_above.enter_context(withheld(module))
            write_picture(run._model, data, args.plot, **asked)
        print(f"Plot: {args.plot}")
