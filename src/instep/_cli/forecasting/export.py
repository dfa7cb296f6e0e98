"""instep export"""

import argparse

from instep._cli.train_flags import add_trust_flag


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", required=True, metavar="FILE.onnx")
    parser.add_argument(
        "--precision", default="fp32", choices=["fp32", "fp16", "int8"], help="of the weights"
    )
    parser.add_argument(
        "--io", default="auto", choices=["auto", "float32", "float64"], help="of input and output"
    )
    parser.add_argument("--quantiles", metavar="A,B", help="add an output with these, such as 0.1,0.5,0.9")
    add_trust_flag(parser)


def main(args: argparse.Namespace) -> None:
    from instep._forecast.run import load

    written = load(args.run, trust_code=args.trust_code).export(
        args.out, quantiles=args.quantiles, precision=args.precision, io=args.io
    )
    print(
        f"Wrote {args.out}: {written['bytes']:,} bytes, {written['io']} in and out. Its inputs: "
        f"{', '.join(written['inputs'])}. "
        f"It differs from the model by at most {written['max_error']:.2g} of a column's spread."
    )
