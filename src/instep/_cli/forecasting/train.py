"""instep train"""

import argparse
from pathlib import Path

from instep._base.errors import InputError
from instep._cli.train_flags import add_brief_help, add_train_flags, given_settings
from instep.compat.proxytsprd import flags as proxytsprd


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="*", metavar="DATA", help="files, folders or a glob")
    parser.add_argument("--json", action="store_true", help="print result.json, and nothing else")
    add_train_flags(parser)
    proxytsprd.add_flags(parser)
    add_brief_help(parser, [])


def main(args: argparse.Namespace) -> None:
    from instep._base.files import to_json
    from instep._cli.forecasting.scores import print_run, print_scores
    from instep._forecast.run import load, train
    from instep._ranks.world import placement

    runtime = proxytsprd.translate(args)
    speaks = placement().rank == 0
    if runtime:
        if speaks:
            run = load(_newest_run(args), trust_code=bool(args.trust_code))
            scores = run.evaluate(args.data or None, runtimes=[runtime])
            print(to_json(scores)) if args.json else print_scores(scores, run)
        return
    run = train(args.data, config=args.config, **given_settings(args))
    if speaks:
        print(to_json(run.result)) if args.json else print_run(run)


def _newest_run(args: argparse.Namespace) -> Path:
    """`--out`, or else the newest finished run of the config's model in its output folder."""
    from instep._forecast.config.request import Request
    from instep._runs import names
    from instep._runs.result import read_result

    settings = Request.gather(None, args.config, given_settings(args)).settings
    if settings.out:
        return Path(settings.out)
    finished = Path(settings.runs_folder).glob(f"*/{names.WEIGHTS}")
    for weights in sorted(finished, key=lambda path: path.stat().st_mtime, reverse=True):
        if read_result(weights.parent)["config"].get("model") == settings.model:
            return weights.parent
    raise InputError(
        f"there is no trained {settings.model} in {settings.runs_folder} to evaluate. "
        "Train first, or give a run's folder as --out."
    )
