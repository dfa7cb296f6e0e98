"""The report of one run or of several, top to bottom."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from instep._base.errors import InputError, listing
from instep._report.page import Page, Tile
from instep._report.record import RunRecord, dig, figure, read_runs, windows_in_an_epoch
from instep._report.sections import accuracy
from instep._report.sections.breakdown import add_breakdown
from instep._report.sections.comparison import add_comparison, largest, setting_text
from instep._report.sections.contributions import add_contributions
from instep._report.sections.examples import add_forecasts, add_next_forecast
from instep._report.sections.maps import add_maps
from instep._report.sections.outcome import add_diagnosis, add_failure
from instep._report.sections.timing import add_operators, add_rank_times
from instep._report.units import count, duration, number, prefixed
from instep._report.verdict import Trial, tiles, verdict_on


def write_report(run_folders: Sequence[Path], out: Path) -> None:
    """Write one run's page, or several runs side by side, as the single file `out`."""
    runs = read_runs(run_folders)
    if not runs:
        raise InputError("A report needs at least one run.")
    try:
        page = _run_page(runs[0]) if len(runs) == 1 else _comparison_page(runs)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The JSON files in {listing(run.folder for run in runs)} are not as instep writes them "
            f"({type(error).__name__}: {error}). Were they edited?"
        ) from error
    page.write(Path(out))


def _comparison_page(runs: Sequence[RunRecord]) -> Page:
    page = Page(f"{len(runs)} runs side by side", listing(run.name for run in runs))
    add_comparison(page, runs)
    return page


def _run_page(run: RunRecord) -> Page:
    page = Page(run.name, " \N{MIDDLE DOT} ".join(_description(run)))
    if run.status != "done":
        add_failure(page, run)
    trial, found = Trial.of(run), run.forecasts or {}
    add_next_forecast(page, run)
    if found.get("next"):
        page.interlude()
    page.tiles(tiles(trial))
    if verdict := verdict_on(run):
        page.notice(verdict.title, verdict.sentences, verdict.tone)
    if trial.scores:
        accuracy.add_accuracy(page, trial)
        if not found.get("breakdown"):
            accuracy.add_squared_lead_errors(page, run)
    add_maps(page, trial, found.get("maps") or [])
    add_breakdown(page, trial, found.get("breakdown") or [])
    add_forecasts(page, [run])
    add_contributions(page, run)
    accuracy.add_modes(page, run)
    if len(run.history) > 1 or (run.history and run.status != "done"):
        page.heading("Training")
        accuracy.add_learning_curves(page, run)
    if run.ranks:
        page.heading("Time")
        page.tiles(_costs(run))
        add_diagnosis(page, run)
        add_rank_times(page, run.ranks)
        add_operators(page, run.folder / "trace.json")
    _add_settings(page, run)
    return page


def _description(run: RunRecord) -> Iterator[str]:
    config, data = run.result.get("config") or {}, run.result.get("data") or {}
    if config:
        how = [str(config[key]) for key in ("framework", "precision") if config.get(key)]
        emulated = dig(run.result, "model", "arithmetic") == "emulated"
        yield ", ".join([run.model, *how]) + " (emulated)" * emulated
    series = data.get("series")
    if series and data.get("columns"):
        source = f"{listing((Path(path).name for path in config['data']), 2)}: " if config.get("data") else ""
        yield f"{source}{count(series, 'series')} of {count(len(data['columns']), 'column')}"
    if config.get("lookback") and config.get("horizon"):
        yield f"{count(config['lookback'], 'row')} in, {config['horizon']:,} out"
    if run.ranks:
        hosts = len({account.get("host") for account in run.ranks})
        yield f"{count(len(run.ranks), 'rank')} on {count(hosts, 'host')}"


def _costs(run: RunRecord) -> Iterator[Tile]:
    if rate := run.figure("speed", "windows_per_second"):
        windows = run.figure("data", "windows", "train")
        yield Tile("Windows a second", number(rate, 3), f"{number(windows)} to train on" if windows else "")
    if wall := largest(run, "wall_seconds"):
        skipped = int(run.figure("skipped_steps") or 0)
        note = count(len(run.history), "epoch") + (f", {count(skipped, 'step')} skipped" if skipped else "")
        trained = sum(figure(rank, "windows") or 0 for rank in run.ranks)
        if trained < len(run.history) * windows_in_an_epoch(run.result):
            note = f"of its last launch; {note} in all"
        yield Tile("Wall time", duration(wall), note if run.history else "")
    if peak := largest(run, "peak_rss_bytes"):
        yield Tile("Peak memory", prefixed(peak, "B"), "of one rank")


def _add_settings(page: Page, run: RunRecord) -> None:
    windows = dig(run.result, "data", "windows") or {}
    data = {
        key: value for key, value in (run.result.get("data") or {}).items() if key not in ("windows", "graph")
    }
    groups = {
        "Training": run.result.get("config"),
        "Model": run.result.get("model"),
        "Data": data | {f"{part} windows": size for part, size in windows.items()},
        "System": run.result.get("system"),
    }
    if any(groups.values()):
        page.heading("Settings")
    for title, settings in groups.items():
        if settings:
            with page.folded(title):
                page.facts({k: setting_text(v) for k, v in settings.items() if v not in (None, [], {})})
