"""ProxyTSPRD's spellings of the training flags."""

import argparse
import logging

logger = logging.getLogger(__name__)

_RUNTIMES = {"infer": "torch", "infer_onnx": "onnx", "onnxfp16": "onnx-fp16", "onnxi8": "onnx-int8"}
_NO_EFFECT = ("mgpu_strategy", "machine_name", "train_suffix", "write_graph")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("ProxyTSPRD's spellings")
    for spelling, meaning in {
        "n_units": "ranks",
        "n_gpus": "ranks",
        "n_cpus": "threads",
        "n_epochs": "epochs",
        "batch_size": "rank_batch_size",
    }.items():
        group.add_argument(
            f"--{spelling}", dest=meaning, type=int, metavar="N", help=f"--{meaning.replace('_', '-')}"
        )
    group.add_argument("--config_file", dest="config", metavar="FILE", help="--config")
    group.add_argument(
        "--dtype", dest="precision", choices=["fp16", "amp", "fp32", "fp64"], help="--precision"
    )
    group.add_argument("--platform", choices=["cpu", "gpu"], help="--device")
    group.add_argument("--profiling", type=int, choices=[0, 1], nargs="?", const=1, help="--profile")
    group.add_argument(
        "--run_type", choices=["train", *_RUNTIMES], help="all but train evaluate the newest run"
    )
    group.add_argument("--mgpu_strategy", choices=["HVD", "DDP", "None"], help="no effect")
    group.add_argument("--machine_name", metavar="NAME", help="no effect")
    group.add_argument("--train_suffix", metavar="TEXT", help="no effect")
    group.add_argument("--write_graph", action="store_true", help="no effect")


def translate(args: argparse.Namespace) -> str | None:
    """Returns the runtime to evaluate on, if the command line asks for that and not for training."""
    if args.platform and not args.device:
        args.device = {"cpu": "cpu", "gpu": "cuda"}[args.platform]
    if args.profiling:
        args.profile = True
    if idle := [f"--{name}" for name in _NO_EFFECT if getattr(args, name)]:
        logger.info("These flags have no effect: %s.", ", ".join(idle))
    return _RUNTIMES.get(args.run_type)
