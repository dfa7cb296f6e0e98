"""Run the unfinished cells, each in a fresh process, so that a crash or a memory peak stays its own."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from instep._base.errors import InputError, InstepError
from instep._base.files import write_json
from instep._base.host.signals import catching, on_parent_death
from instep._forecast.config.trust import check_trusted
from instep._report.units import number
from instep._sweep.grid import Cell
from instep._sweep.outcomes import Outcome, outcome_of
from instep._sweep.plan import SweepPlan

logger = logging.getLogger(__name__)


def cell_command(plan: SweepPlan) -> list[str]:
    """The words that run one cell, given its number after them. The caller has checked the models."""
    trust = ["--trust-code"] * any(":" in cell.model for cell in plan.cells)
    return [sys.executable, "-m", "instep", "sweep", f"--out={plan.folder}", *trust, "--cell"]


def check_stored_models(plan: SweepPlan, named: Collection[str]) -> None:
    """Refuse to import a module that only sweep.json names, or from a folder that only it names."""
    here = Path(plan.directory) == Path.cwd()
    for cell in plan.cells:
        if not (here and cell.model in named) and outcome_of(plan, cell).status != "done":
            check_trusted(plan.folder, cell.model, trust_code=False)


def run_cells(plan: SweepPlan) -> None:
    waiting = [index for index, cell in enumerate(plan.cells) if outcome_of(plan, cell).status != "done"]
    if len(waiting) < len(plan.cells):
        logger.info("%d of %d runs are done already.", len(plan.cells) - len(waiting), len(plan.cells))
    for index in waiting:
        outcome = _run_apart(plan, index)
        logger.info("[%d/%d] %s: %s", index + 1, len(plan.cells), outcome.cell.name, _in_a_line(outcome))


def run_cell(plan: SweepPlan, index: int, *, trust_code: bool) -> None:
    """Train one cell in this process, which may be one rank of several that a launcher started."""
    from instep._forecast.run import train

    if not 0 <= index < len(plan.cells):
        raise InputError(f"--cell is {index}. This sweep's cells are 0 to {len(plan.cells) - 1}.")
    cell = plan.cells[index]
    if outcome_of(plan, cell).status == "done":
        return
    check_trusted(plan.folder, cell.model, trust_code)
    plan.error_file(cell).unlink(missing_ok=True)
    folder = plan.run_folder(cell)
    if os.path.isdir(plan.directory):  # noqa: PTH112
        os.chdir(plan.directory)
    try:
        train(plan.data, **cell.settings(plan.settings), out=folder, resume=(folder / "result.json").exists())
    except Exception as error:
        cause = str(error) if isinstance(error, InstepError) else f"{type(error).__name__}: {error}"
        _note_failure(plan, cell, cause, bad_input=isinstance(error, InputError))
        raise


def _run_apart(plan: SweepPlan, index: int) -> Outcome:
    cell = plan.cells[index]
    plan.error_file(cell).unlink(missing_ok=True)
    with plan.log(cell).open("ab") as log:
        command = [*cell_command(plan), str(index)]
        tie = partial(on_parent_death, signal.SIGTERM)  # If the sweep is killed, the cell saves and stops.
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        code = _wait(subprocess.Popen(command, process_group=0, preexec_fn=tie, **streams))
    outcome = outcome_of(plan, cell)
    if outcome.status != "done" and not outcome.error:
        ending = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"ended with exit code {code}"
        _note_failure(plan, cell, f"its process {ending}. See {plan.log(cell)}.", bad_input=False)
    return outcome_of(plan, cell)


def _wait(process: subprocess.Popen[bytes]) -> int:
    """The cell has a group of its own, so each signal reaches it once, from here, and it can checkpoint."""
    received = []

    def pass_on(kind: int, _: object) -> None:
        received.append(kind)
        process.send_signal(signal.SIGINT)

    with catching((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), pass_on):
        code = process.wait()
    if received:
        raise KeyboardInterrupt("interrupted. The same command goes on from here.")
    return code


def _note_failure(plan: SweepPlan, cell: Cell, message: str, *, bad_input: bool) -> None:
    write_json(plan.error_file(cell), {"format": 1, "message": message, "bad_input": bad_input})


def _in_a_line(outcome: Outcome) -> str:
    if outcome.status != "done":
        return f"failed: {outcome.error.strip().splitlines()[0]}"
    return f"{number(outcome.rate, 3)} windows/s, test MSE {number(outcome.run.figure('test', 'mse'))}"
