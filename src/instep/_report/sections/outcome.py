"""How a run ended: its diagnosis, or its failure."""

from instep._base.errors import listing
from instep._base.spelling import setting
from instep._report.diagnosis import diagnose
from instep._report.page import Page
from instep._report.record import RunRecord
from instep._report.units import count

KINDS = {
    "error": "a rank raised an error",
    "killed": "a rank was killed",
    "stall": "a rank stalled",
    "mismatch": "the ranks disagreed on a collective",
}
MOST_STACKS = 8
MOST_CHARACTERS = 20_000


def add_diagnosis(page: Page, run: RunRecord) -> None:
    diagnosis = diagnose(run.result)
    if diagnosis["sentences"]:
        first, *rest = diagnosis["sentences"]
        advice = rest.pop() if diagnosis["bottleneck"] else ""
        page.notice(first, rest, "warn" if diagnosis["straggler"] else "info", advice)


def add_failure(page: Page, run: RunRecord, subject: str = "This run") -> None:
    failure = run.failure or {}
    facts = []
    if ranks := failure.get("ranks"):
        facts.append(f"At fault: rank{'s' * (len(ranks) > 1)} {listing(ranks)}.")
    if failure.get("collective"):
        facts.append(f'The collective was "{failure["collective"]}".')
    if run.history:
        facts.append(f"It had finished {count(len(run.history), 'epoch')}.")
    if (run.folder / "checkpoint").exists():
        facts.append(
            f"To go on from its last checkpoint, train again with {setting('resume', True)} and this "
            f"{setting('out')}."
        )
    if run.status == "failed":
        cause = KINDS.get(str(failure.get("kind")))
        page.notice(f"{subject} failed{f': {cause}' if cause else ''}.", facts, "bad")
    else:
        ending = "was interrupted" if run.status == "interrupted" else "has not finished"
        page.notice(f"{subject} {ending}.", facts, "warn")
    if message := failure.get("message"):
        page.code(_shortened(str(message)))
    stacks, at_fault = failure.get("stacks") or {}, {str(rank) for rank in ranks or []}
    for rank in sorted(stacks, key=lambda rank: rank not in at_fault)[:MOST_STACKS]:
        with page.folded(f"Stack of rank {rank}"):
            page.code(_shortened(str(stacks[rank])))


def _shortened(text: str) -> str:
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]}\n[see failure.json]\n{text[-half:]}"
