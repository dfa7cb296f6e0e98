"""instep evaluate"""

import argparse
import logging
from functools import partial
from importlib.util import find_spec

from instep._base.errors import InputError
from instep._cli.data_flags import add_data_flags
from instep._cli.train_flags import add_trust_flag, given_reading

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("data", nargs="*", metavar="DATA", help="default: the test part of the training data")
    parser.add_argument(
        "--runtime",
        metavar="A,B,...",
        help="of torch, onnx, onnx-fp16 and onnx-int8 (default: torch, and onnx where it is installed)",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON, and nothing else")
    add_trust_flag(parser)
    add_data_flags(parser)


def main(args: argparse.Namespace) -> None:
    from instep._base.files import to_json
    from instep._cli.forecasting.scores import print_scores
    from instep._forecast.run import load

    run = load(args.run, trust_code=args.trust_code)
    evaluate = partial(run.evaluate, args.data or None, **given_reading(args))
    # ONNX was not asked for, and what it cannot hold must not cost the user their scores.
    with_onnx = find_spec("onnx") and find_spec("onnxruntime") and ":" not in run.result["config"]["model"]
    try:
        scores = evaluate(runtimes=(args.runtime or ("torch,onnx" if with_onnx else "torch")).split(","))
    except InputError as error:
        if args.runtime or not with_onnx:
            raise
        scores = evaluate(runtimes=["torch"])
        logger.warning("ONNX is left out: %s", error)
    print(to_json(scores)) if args.json else print_scores(scores, run)
