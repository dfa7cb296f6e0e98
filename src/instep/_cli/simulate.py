"""instep simulate: write synthetic data in the layouts of real data."""

import argparse
import shlex
from dataclasses import fields


def configure(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", metavar="KIND", required=True)

    grid = kinds.add_parser("grid", help="a power grid's swings under random load steps", allow_abbrev=False)
    grid.add_argument("--scenarios", type=int, default=10, metavar="N", help="how many (10)")
    grid.add_argument("--rows", type=int, default=1500, metavar="N", help="in each, at 50 a second (1500)")
    network = grid.add_mutually_exclusive_group()
    network.add_argument("--buses", type=int, default=68, metavar="N", help="of the built-in network (68)")
    network.add_argument("--graph", metavar="FILE", help="your network: a CSV of from,to,cost, .mat or .npy")
    grid.add_argument(
        "--events", type=int, metavar="N", help="load steps in each, after a quiet start (one in 8 s or so)"
    )
    for flag, text in {
        "ambient": "random load at every bus, as a share of the largest load step",
        "noise": "measurement noise, as a share of each signal's spread",
        "dropouts": "the share of its rows that each PMU loses, in bursts",
    }.items():
        grid.add_argument(f"--{flag}", type=float, default=0.0, metavar="SHARE", help=f"{text} (0)")
    grid.add_argument("--forced", type=float, metavar="HZ", help="a load that swings at this frequency")
    grid.add_argument("--forced-bus", type=int, default=1, metavar="N", help="where that load is (1)")

    climate = kinds.add_parser(
        "climate", help="hourly temperature and pressure at stations", allow_abbrev=False
    )
    climate.add_argument("--months", type=int, default=12, metavar="N", help="how many (12)")
    climate.add_argument(
        "--stations", type=int, default=163, metavar="N", help="each gives two columns (163)"
    )
    climate.add_argument("--start", default="2020-01", metavar="YYYY-MM", help="the first month (2020-01)")

    for kind in (grid, climate):
        kind.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
        kind.add_argument(
            "--seed", type=int, default=0, metavar="N", help="the same seed gives the same data (0)"
        )


def main(args: argparse.Namespace) -> None:
    if args.kind == "grid":
        from instep._data import simulate_grid
        from instep._data.simulation.disturbances import Disturbances

        asked = Disturbances(**{flag.name: getattr(args, flag.name) for flag in fields(Disturbances)})
        simulate_grid(
            args.out,
            args.scenarios,
            rows=args.rows,
            buses=args.buses,
            graph=args.graph,
            seed=args.seed,
            disturbances=asked,
        )
        what = f"{args.scenarios} scenario{'s' * (args.scenarios > 1)}"
    else:
        from instep._data import simulate_climate

        simulate_climate(args.out, args.months, stations=args.stations, start=args.start, seed=args.seed)
        what = f"{args.months} month{'s' * (args.months > 1)}"
    print(f"Wrote {what} of synthetic {args.kind} data to {args.out}.")
    print(f"Train on it with: instep train {shlex.quote(args.out)}")
