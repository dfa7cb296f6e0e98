"""instep doctor: can this machine run a job?"""

import argparse

from instep._base.files import to_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def main(args: argparse.Namespace) -> int:
    from instep._ranks.launch.checkup import examine

    findings = examine()
    healthy = all(finding.status != "failed" for finding in findings)
    if args.json:
        print(to_json({"format": 1, "ok": healthy, "checks": [finding._asdict() for finding in findings]}))
    else:
        for finding in findings:
            detail = finding.detail.replace("\n", "\n" + " " * 22)
            print(f"{finding.status:<8} {finding.name:<12} {detail}")
    return 0 if healthy else 3
