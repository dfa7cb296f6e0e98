"""instep export"""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", required=True, metavar="FILE.onnx")
    parser.add_argument(
        "--precision", default="fp32", choices=["fp32", "fp16", "int8"], help="of the weights"
    )
    parser.add_argument(
        "--io", default="auto", choices=["auto", "float32", "float64"], help="of input and output"
    )


def main(args: argparse.Namespace) -> None:
    from instep._forecast.run import load

    written = load(args.run).export(args.out, precision=args.precision, io=args.io)
    print(
        f"Wrote {args.out}: {written['bytes']:,} bytes, {written['io']} in and out. "
        f"It differs from the model by at most {written['max_error']:.2g} of a column's spread."
    )
