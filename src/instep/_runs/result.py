"""What `result.json` holds (docs/formats.md), and how that of an earlier release becomes today's."""

from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from instep._base.errors import InputError
from instep._base.files import read_json
from instep._runs import names

FORMAT = 2


class Data(TypedDict):
    kind: str
    series: int
    rows: int
    columns: list[str]
    step_seconds: float | None
    windows: dict[str, int]
    fingerprint: str
    sample: NotRequired[int]  # the series that were validated and tested on, if not all
    graph: NotRequired[dict[str, Any]]


class Model(TypedDict):
    name: str
    engine: str
    arithmetic: NotRequired[str]  # of a network in 16 bits: "native" or "emulated"
    parameters: int
    options: dict[str, Any]
    members: list[dict[str, Any]]


class Scores(TypedDict, total=False):
    mse: float
    mae: float
    mase: float
    bias: float
    pinball: float
    windows: int
    baselines: dict[str, dict[str, Any]]
    columns: dict[str, dict[str, float]]
    by_lead: dict[str, list[float]]
    coverage: dict[str, float]
    runtimes: dict[str, dict[str, float]]


class Outcome(TypedDict, total=False):
    """What the ranks find out."""

    system: dict[str, Any]
    history: list[dict[str, Any]]
    model: Model
    best_epoch: int
    skipped_steps: int
    refitted: bool
    tested: list[dict[str, Any]]  # the members as they were when `test` was scored, where they have changed
    val_mse: float  # of a blend. Any other model's is in its history
    test: Scores
    speed: dict[str, Any]
    ranks: list[dict[str, Any]]
    candidates: list[dict[str, Any]]
    modes: list[dict[str, Any]]
    contributions: dict[str, Any]
    # On their way to forecasts.json, and never stored here.
    examples: Any
    upcoming: Any
    breakdown: Any


class Result(Outcome):
    format: int
    status: Literal["done", "failed", "interrupted"]
    name: str
    config: dict[str, Any]
    data: Data
    problem: dict[str, Any]
    layout: dict[str, Any] | None
    scaling: dict[str, list[float]]
    diagnosis: NotRequired[dict[str, Any]]


def read_result(folder: Path) -> Result:
    path = folder / names.RESULT
    if not path.is_file():
        cause = f"it holds no {names.RESULT}" if folder.exists() else "there is no such folder"
        raise InputError(f"{folder} is not a run: {cause}. Give the folder that training wrote.")
    result = read_json(path, newest_format=FORMAT)
    if "status" not in result or not all(isinstance(result.get(key), dict) for key in ("config", "data")):
        raise InputError(f"{path} is not a training run's. Give the folder that training wrote.")
    try:
        return cast(Result, _from_format_1(result) if result["format"] == 1 else result)
    except KeyError as error:
        raise InputError(f"{path} lacks {error}. Copy the run's folder again.") from error


def _from_format_1(result: dict[str, Any]) -> dict[str, Any]:
    """It had one problem, all columns in and out, and its `auto` chose one of four plain fits."""
    config = result["config"]
    sizes = {"lookback": config["lookback"], "horizon": config["horizon"]}
    if config["model"] == "auto":
        choice = {"members": ["linear", "dmd", "cnn", "lstm"], "choose": True, "noise": 0}
        config |= {"model_options": (config["model_options"] or {}) | choice, "refit": False}
    if model := result.get("model"):
        own = {"lookback": sizes["lookback"], "anchor": config["anchor"], "options": model["options"]}
        model["members"] = [{"name": model["name"], **own}]
    problem = {"targets": result["data"]["columns"], **sizes}
    return result | {"format": FORMAT, "problem": problem, "layout": None}
