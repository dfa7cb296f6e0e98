"""instep evaluate"""

import argparse
from importlib.util import find_spec

from instep._cli.data_flags import add_data_flags
from instep._cli.train_flags import given_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("data", nargs="*", metavar="DATA", help="default: the test part of the training data")
    parser.add_argument(
        "--runtime",
        metavar="A,B,...",
        help="of torch, onnx, onnx-fp16 and onnx-int8 (default: torch, and onnx where it is installed)",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON, and nothing else")
    add_data_flags(parser)


def main(args: argparse.Namespace) -> None:
    from instep._cli.scores import print_scores
    from instep._files import to_json
    from instep._forecast.run import load

    run = load(args.run)
    # A user's own module may hold what ONNX cannot, and that must not cost them their scores.
    with_onnx = find_spec("onnx") and find_spec("onnxruntime") and ":" not in run.result["config"]["model"]
    runtimes = (args.runtime or ("torch,onnx" if with_onnx else "torch")).split(",")
    scores = run.evaluate(args.data or None, runtimes=runtimes, **given_settings(args))
    print(to_json(scores)) if args.json else print_scores(scores, run.result["model"]["name"])
