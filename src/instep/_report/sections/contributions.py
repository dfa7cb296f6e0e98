"""What a forecast is made from: the columns' roles, and what each input and member adds."""

from typing import Any

from instep._base.errors import listing
from instep._report.page import Cell, Page
from instep._report.record import RunRecord, dig, figure
from instep._report.sections.timing import seconds_cell, share_cell
from instep._report.units import count

ROLES = {"known": "Known in advance", "past": "Known up to now", "static": "Static"}


def add_contributions(page: Page, run: RunRecord) -> None:
    found, problem = run.result.get("contributions") or {}, run.result.get("problem") or {}
    members = _members(run, found)
    if not problem and not members:
        return
    page.heading("Inputs and members" if members else "Inputs")
    if problem:
        page.facts({name: text for name, text in _statement(problem).items() if text})
    sample = count(found.get("windows", 0), "test window")
    if inputs := found.get("inputs"):
        page.subheading("What each input adds")
        page.text(
            f"How the error grows when an input is shuffled among {sample}. It shows what the model leans "
            "on: of two inputs that say the same, either may seem to add little."
        )
        ranked = sorted(inputs, key=lambda own: -(own["shuffled"] or 0))
        rows = ([own["name"], ROLES[own["role"]], _change(own["shuffled"])] for own in ranked)
        page.table(["Input", "Role", "Error when shuffled"], rows)
    if members:
        page.subheading("What each member adds")
        rows_weighed = "validation and test rows" if run.result.get("refitted") else "validation rows"
        page.text(
            f"The weights and the MSE come from the {rows_weighed}."
            + f" The changes in error are on {sample}, beside the blend that was tested, whose weights came "
            "from the validation rows alone." * bool(found.get("members"))
        )
        page.records(members)


def _statement(problem: dict[str, Any]) -> dict[str, str | None]:
    return {
        "Targets": listing(problem["targets"], 6),
        **{words: listing(dig(problem, role, "columns") or [], 6) for role, words in ROLES.items()},
        "Holidays": problem.get("holidays"),
        "Seasons": ", ".join(count(rows, "row") for rows in problem.get("seasons") or ()),
        "Lookback": count(problem["lookback"], "row"),
        "Horizon": count(problem["horizon"], "row"),
        "Quantiles": ", ".join(f"{level:g}" for level in problem.get("quantiles") or ()),
    }


def _members(run: RunRecord, found: dict[str, Any]) -> list[dict[str, object]]:
    stored = dig(run.result, "model", "members") or []
    candidates = run.result.get("candidates") or [
        {"model": own["name"], "weight": own.get("weight")} for own in stored if len(stored) > 1
    ]
    tested = {own["name"]: own for own in found.get("members") or ()}
    # Format 1 kept the one with the least error.
    least = min((error for own in candidates if (error := figure(own, "val_mse")) is not None), default=None)
    return [
        {
            "Member": own.get("model"),
            "Weight": share_cell(own.get("weight", float(least is not None and own.get("val_mse") == least))),
            "MSE": figure(own, "val_mse"),
            "Error of it alone": _change(figure(tested, own.get("model"), "alone")),
            "Error without it": _change(figure(tested, own.get("model"), "without")),
            "Time": None if "seconds" not in own else seconds_cell(figure(own, "seconds")),
        }
        for own in candidates
    ]


def _change(ratio: float | None) -> Cell | None:
    if ratio is None:
        return None
    return Cell(f"{ratio - 1:+,.{1 if abs(ratio - 1) < 0.1 else 0}%}", ratio)
