"""instep predict"""

import argparse
from pathlib import Path

from instep._cli.data_flags import add_data_flags
from instep._cli.train_flags import add_trust_flag, given_reading


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("data", nargs="+", metavar="DATA", help="series that end where the forecast begins")
    add_forecast_flags(parser)
    parser.add_argument("--quantiles", metavar="A,B", help="add these, such as 0.1,0.5,0.9")
    parser.add_argument("--horizon", metavar="N", help="rows, or a span such as 48h (default: the run's)")
    parser.add_argument("--runtime", default="torch", choices=["torch", "onnx", "onnx-fp16", "onnx-int8"])
    add_trust_flag(parser)
    add_data_flags(parser)


def add_forecast_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", dest="file", required=True, type=Path, metavar="FILE", help=".csv, .tsv, .parquet or .nc"
    )
    parser.add_argument("--future", nargs="+", metavar="FILE", help="the known inputs, by series and time")
    parser.add_argument(
        "--interval", type=float, metavar="LEVEL", help="add bounds at this level, such as 0.9"
    )
    parser.add_argument(
        "--keep-readings", action="store_true", help="believe even a reading far outside its forecast"
    )


def main(args: argparse.Namespace) -> None:
    from instep._forecast.serve.output import check_destination, write_prediction
    from instep._forecast.serve.prediction import predict
    from instep._forecast.serve.run import load

    run = load(args.run, trust_code=args.trust_code)
    check_destination(args.file, [args.data, args.future, run.result["config"].get("data")])
    asked = {
        name: getattr(args, name)
        for name in ("future", "quantiles", "interval", "horizon", "runtime", "keep_readings")
    }
    made = predict(run._model, args.data, **asked, reading=given_reading(args))
    print(f"Wrote {write_prediction(made, args.file):,} rows to {args.file}")
