"""Times Hornbeam on this machine's CPU, and prints each section as Markdown."""

import argparse
import json
import os
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from hornbeam.app.settings import DEFAULT_MODEL

from .method import Run
from .peers.process import PEERS, is_installed
from .sections import (
    candidates,
    constraints,
    drafts,
    exact,
    host,
    live,
    recommenders,
    reloads,
    rules,
    serving,
    speed,
    start_up,
    training,
    widths,
)
from .server import DTYPE

SECTIONS = {
    "workloads": speed.workloads,
    "int8": speed.int8,
    "widths": widths.widths,
    "catalog": constraints.catalog,
    "schema": constraints.schema,
    "prefix": serving.prefix,
    "streaming": serving.streaming,
    "t5": speed.t5,
    "drafts": drafts.drafts,
    "recommenders": recommenders.recommenders,
    "exact": exact.exact,
    "rules": rules.rules,
    "training": training.training,
    "candidates": candidates.candidates,
    "live": live.live,
    "reloads": reloads.reloads,
    "host": host.host,
    "start-up": start_up.start_up,
}
CASES = {
    "workloads": speed.WORKLOADS,
    "recommenders": recommenders.CASES,
    "host": host.CASES,
    "live": live.CASES,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "sections", nargs="*", default=list(SECTIONS), help=f"of {', '.join(SECTIONS)}; default all"
    )
    add("--model", default=DEFAULT_MODEL, help="the decoder to time")
    add("--rounds", type=int, default=Run.rounds, help="timed rounds, after one to warm up")
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(filter(is_installed, PEERS)),
        help="default: all that are installed; give no name to skip them",
    )
    add(
        "--patience",
        type=float,
        default=Run.patience,
        metavar="SECONDS",
        help="a peer that takes longer over its first round is timed by that round alone",
    )
    add("--shrink", type=int, default=1, metavar="N", help="divide sizes by N, for a trial run")
    add(
        "--only",
        nargs="+",
        choices=[case for cases in CASES.values() for case in cases],
        default=[],
        help=f"the cases to run in the sections {', '.join(CASES)}; default all",
    )
    add(
        "--purchases",
        nargs=2,
        type=Path,
        default=[],
        metavar=("INDEX", "INTER"),
        help="train the recommenders on your own index.json and inter.json",
    )
    add("--json", type=Path, metavar="FILE", help="also write the tables here")
    add("--plot", type=Path, metavar="FILE", help="draw the workloads, as .svg or .png")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if missing := [peer for peer in arguments.peers if not is_installed(peer)]:
        parser.error(f"{missing[0]} is not installed; run make bench-peers")
    if min(arguments.rounds, arguments.shrink) < 1:
        parser.error("--rounds and --shrink must be at least 1")
    for section, cases in CASES.items():
        if arguments.only and section in arguments.sections and not {*cases} & {*arguments.only}:
            parser.error(f"--only names no case of {section}; choose from {', '.join(cases)}")
    if arguments.plot and "workloads" not in arguments.sections:
        parser.error("--plot needs the section workloads")
    return arguments


def main() -> None:
    given = parse_arguments()
    disable_progress_bar()
    run = Run(
        given.model,
        given.rounds,
        given.peers,
        given.patience,
        given.shrink,
        given.only,
        given.purchases,
    )
    setup = (
        f"Hornbeam {version('hornbeam')}, torch {version('torch')}, {run.model} in {DTYPE}, "
        f"{len(os.sched_getaffinity(0))} cores. Rounds: {run.rounds}."
    )
    print(setup, flush=True)
    results = {}
    for name in given.sections:
        tables = list(SECTIONS[name](run))
        print(*(table.markdown() for table in tables), sep="\n", flush=True)
        results[name] = [asdict(table) for table in tables]
        if given.json:
            given.json.write_text(json.dumps({"setup": setup, "sections": results}, indent=1))
        if given.plot and name == "workloads":
            from .plot import draw  # Nothing else needs matplotlib.

            draw(tables[0], given.plot)


if __name__ == "__main__":
    main()
