"""Several runs as one result: five of them, of one workload, that pass and agree within 5%."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from instep._base.errors import InputError, listing
from instep._base.files import check_format, natural_key, read_json, write_json, writing
from instep._report.units import is_number
from instep._runs import check_replaceable
from instep._storage.results.pages import write_runs_page
from instep._storage.results.summary import FORMAT, NOTICE

RUNS_NEEDED = 5
MOST_SPREAD_PERCENT = 5.0
REPORT_NAME = "mlperf_storage_report"

# Label, key in the report, and key in a summary's `metric`, where the mean's key is the overall one too.
_TRAINING = [
    ("Samples/s", "train_throughput_samples_per_second", "train_throughput_mean_samples_per_second"),
    ("MB/s", "train_throughput_MB_per_second", "train_io_mean_MB_per_second"),
    ("AU %", "train_au_percentage", "train_au_mean_percentage"),
]
_CHECKPOINTING = [
    ("Save GB/s", "save_checkpoint_io_GB_per_second", "save_checkpoint_io_mean_GB_per_second"),
    ("Load GB/s", "load_checkpoint_io_GB_per_second", "load_checkpoint_io_mean_GB_per_second"),
]
_SAME_IN_ALL = (
    "model",
    "accelerator_type",
    "num_accelerators",
    "num_hosts",
    "num_files_train",
    "num_samples_per_file",
    "category",
)
_SAME_WITHIN = {"io": ("direct", "evicted", "checksums"), "metric": ("checkpoint_size_GB",)}
# The rules ask for a new seed in each run.
_MAY_DIFFER = ("train.seed", "dataset.data_folder", "checkpoint.checkpoint_folder", "storage.storage_root")


def reportgen(folder: Path) -> dict[str, Any]:
    """Write the report beside the runs. Its `problems` are empty if they make a result."""
    summaries = _summaries(folder)
    first = next(iter(summaries.values()))
    figures = [figure for figure in _CHECKPOINTING if figure[2] in first["metric"]] or _TRAINING
    _check_alike(summaries, folder)
    runs = {
        name: {key: _figure(summary, source, folder / name) for _, key, source in figures}
        for name, summary in summaries.items()
    }
    overall: dict[str, Any] = {
        key: first.get(key) for key in ("model", "num_files_train", "num_samples_per_file")
    } | {
        "accelerator": first.get("accelerator_type"),
        "num_client_hosts": first.get("num_hosts"),
        "num_benchmark_runs": len(runs),
        "train_num_accelerators": first.get("num_accelerators"),
    }
    spreads = []
    for _, key, _ in figures:
        values = [run[key] for run in runs.values()]
        for statistic, value in (("mean", fmean(values)), ("stdev", pstdev(values))):
            overall[re.sub("_(?=samples|MB|GB|percentage)", f"_{statistic}_", key)] = value
        if key.endswith("per_second") and fmean(values):
            spreads.append(100 * (max(values) - min(values)) / fmean(values))
    overall["spread_percentage"] = max(spreads, default=0.0)
    problems = list(_problems(summaries, overall["spread_percentage"]))
    warnings = [str(warning) for summary in summaries.values() for warning in summary.get("warnings", ())]
    report = {
        "format": FORMAT,
        "notice": NOTICE,
        "valid": not problems,
        "comparable": first.get("comparable"),
        "problems": problems,
        "warnings": list(dict.fromkeys(warnings)),
        "overall": overall,
        "runs": runs,
    }
    for suffix in ("json", "html"):
        check_replaceable(folder / f"{REPORT_NAME}.{suffix}", "results_dir")
    with writing(folder / f"{REPORT_NAME}.json", "--results-dir"):
        write_json(folder / f"{REPORT_NAME}.json", report)
    write_runs_page(report, [(label, key) for label, key, _ in figures], folder / f"{REPORT_NAME}.html")
    return report


def _summaries(folder: Path) -> dict[str, dict[str, Any]]:
    paths = sorted(folder.glob("*/summary.json"), key=lambda path: natural_key(path.parent.name))
    if not paths:
        cause = (
            "is one run, with its own report.html" if (folder / "summary.json").exists() else "holds no run"
        )
        raise InputError(
            f"{folder} {cause}. Give the folder that has run1/summary.json, run2/summary.json and so on."
        )
    summaries = {}
    for path in paths:
        summary = summaries[path.parent.name] = read_json(path)
        check_format(path, summary.get("format", FORMAT), FORMAT)  # DLIO's own have no version
        if not isinstance(summary.get("metric"), dict):
            raise InputError(f"{path} has no `metric`, so it is not a storage run's summary.")
        if not summary["metric"]:  # DLIO's datagen leaves one
            del summaries[path.parent.name]
    if not summaries:
        raise InputError(f"No summary.json under {folder} has any figure in its `metric`.")
    return summaries


def _check_alike(summaries: dict[str, dict[str, Any]], folder: Path) -> None:
    settings = {name: _settings(summary) for name, summary in summaries.items()}
    first = next(iter(settings.values()))
    for key in dict.fromkeys(key for own in settings.values() for key in own):
        if any(own.get(key) != first.get(key) for own in settings.values()):
            found = listing(f"{name} has {own.get(key)}" for name, own in settings.items())
            raise InputError(
                f"The runs in {folder} differ in {key}: {found}. Keep each setting in its own folder."
            )


def _settings(summary: dict[str, Any]) -> dict[str, Any]:
    """What decides a run's figures. DLIO's summaries have only some of it."""

    def section(name: str) -> dict[str, Any]:
        return summary[name] if isinstance(summary.get(name), dict) else {}

    return {
        **{key: summary.get(key) for key in _SAME_IN_ALL},
        **{key: value for key, value in section("parameters").items() if key not in _MAY_DIFFER},
        **{f"{name}.{key}": section(name).get(key) for name, keys in _SAME_WITHIN.items() for key in keys},
        "comparable": summary.get("comparable"),
    }


def _figure(summary: dict[str, Any], key: str, run: Path) -> float:
    value = summary["metric"].get(key)
    if not is_number(value):
        raise InputError(f"{run / 'summary.json'}: metric.{key} is {value!r}, where a number is expected.")
    return value


def _problems(summaries: dict[str, dict[str, Any]], spread: float) -> Iterator[str]:
    if len(summaries) < RUNS_NEEDED:
        yield f"{RUNS_NEEDED} runs are needed, and there are {len(summaries)}: {listing(summaries)}."
    if spread > MOST_SPREAD_PERCENT:
        yield f"The fastest and slowest runs differ by {spread:.1f}% of the mean, and must agree within 5%."
    failed = [
        name for name, run in summaries.items() if run["metric"].get("train_au_meet_expectation") == "fail"
    ]
    if failed:
        yield f"AU is too low in {listing(failed)}."
