"""instep completion"""

import argparse

from instep._base.extras import require


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "tcsh"])
    parser.epilog = 'For bash, add to ~/.bashrc: eval "$(instep completion bash)"'


def main(args: argparse.Namespace) -> None:
    from instep._cli.main import build_parser

    shtab = require("shtab", extra="completion", purpose="Shell completion")
    parser = build_parser()
    _mark_paths(parser, shtab.FILE)
    print(shtab.complete(parser, shell=args.shell))


def _mark_paths(parser: argparse.ArgumentParser, complete_files: object) -> None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                _mark_paths(subparser, complete_files)
        elif str(action.metavar).startswith(("FILE", "DIR", "DATA", "RUN")):
            vars(action)["complete"] = complete_files
