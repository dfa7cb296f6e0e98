"""A sweep as a Slurm job array.

The user's words stay in sweep.json. Only two paths reach a script, quoted, and none reaches an #SBATCH line,
which has no quoting.
"""

import shlex
import sys
from pathlib import Path

from instep._base.files import write_text
from instep._sweep.outcomes import outcome_of
from instep._sweep.plan import SweepPlan
from instep._sweep.runner import cell_command


def write_scripts(plan: SweepPlan) -> Path | None:
    """Write the array of the cells that are not done, and return the script that submits it."""
    waiting = [index for index, cell in enumerate(plan.cells) if outcome_of(plan, cell).status != "done"]
    if not waiting:
        return None
    for name, text in (("sweep.sbatch", _array(plan, waiting)), ("submit.sh", _submission(plan, waiting))):
        write_text(plan.folder / name, text)
        (plan.folder / name).chmod((plan.folder / name).stat().st_mode | 0o100)
    return plan.folder / "submit.sh"


def _array(plan: SweepPlan, waiting: list[int]) -> str:
    # Slurm would hide each rank's GPU from the others, and NCCL then cannot reach it.
    gpus = "#SBATCH --gpus-per-task=1\n" if plan.settings.get("device") == "cuda" else ""
    binding = " --gpu-bind=none" if gpus else ""
    threads = int(plan.settings["threads"])
    return f"""#!/bin/bash
#SBATCH --job-name=instep-sweep
#SBATCH --array={_ranges(waiting)}
#SBATCH --ntasks={max(int(plan.cells[index].ranks) for index in waiting)}
#SBATCH --cpus-per-task={threads}
#SBATCH --signal=TERM@60
{gpus}
# Task N of the array trains cell N of sweep.json. submit.sh asks for only as many ranks as each needs.
set -eu
ranks=({" ".join(str(int(cell.ranks)) for cell in plan.cells)})
exec srun --ntasks="${{ranks[$SLURM_ARRAY_TASK_ID]}}" --cpus-per-task={threads}{binding} --kill-on-bad-exit \\
    {shlex.join(cell_command(plan))} "$SLURM_ARRAY_TASK_ID"
"""


def _submission(plan: SweepPlan, waiting: list[int]) -> str:
    by_ranks: dict[int, list[int]] = {}
    for index in waiting:
        by_ranks.setdefault(int(plan.cells[index].ranks), []).append(index)
    arrays = "".join(f"submit {ranks} {_ranges(indices)}\n" for ranks, indices in sorted(by_ranks.items()))
    collect = shlex.join([sys.executable, "-m", "instep", "sweep", "--out=..", "--collect"])
    return f"""#!/bin/bash
# Submits an array for each rank count, then a job that writes the table and the report.
# Arguments go to sbatch, as in: ./submit.sh --partition=debug --time=30
set -eu
cd "$(dirname "$0")/logs"
options=("$@")
after=afterany
submit() {{
    job=$(sbatch --parsable ${{options[@]+"${{options[@]}}"}} --ntasks="$1" --array="$2" ../sweep.sbatch)
    echo "job ${{job%%;*}}: cells $2 with --ntasks=$1"
    after="$after:${{job%%;*}}"
}}
{arrays}sbatch "$@" --job-name=instep-collect --nodes=1 --ntasks=1 --dependency="$after" \\
    --wrap={shlex.quote(collect)}
"""


def _ranges(indices: list[int]) -> str:
    """Ascending numbers as Slurm writes them: 0-3,7."""
    spans: list[list[int]] = []
    for index in indices:
        if spans and spans[-1][1] == index - 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
