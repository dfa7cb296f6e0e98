import ast
import re
from pathlib import Path

import pytest

import instep
from instep import InputError, RankError
from instep._base.spelling import setting
from instep._ranks.watchdog.failure import describe
from instep._ranks.watchdog.judge import Verdict
from instep.spark._failures import REWORDED, as_error, failure_in, failure_of, marked, reworded

KEYS = describe(Verdict("error", "raised", [0], ""), {}, None).keys()
REPORT = "Stage failed because barrier task ResultTask(3, 1) from barrier stage 3 failed.\n"


def shared_wording():
    """The strings that the loop and the world can put in a message, with the settings that they name."""
    for package in ("_training", "_ranks/world", "_ranks/watchdog"):
        for path in (Path(instep.__file__).parent / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in set(nodes) - docstrings:
                if isinstance(node, ast.Constant | ast.JoinedStr):
                    yield "".join(map(spelled, getattr(node, "values", [node])))
                elif isinstance(node, ast.Call) and ast.unparse(node.func) == "writing":
                    yield from (f"Choose another {spelled(ast.Expr(own))}" for own in node.args[1:])


def spelled(part):
    if isinstance(part, ast.Constant):
        return str(part.value)
    is_setting = ast.unparse(part.value).startswith("setting(")
    return setting(*map(ast.literal_eval, part.value.args)) if is_setting else ""


def test_no_shared_message_reaches_the_driver_with_a_setting_that_estimators_lack():
    texts = [text for text in shared_wording() if "`backend" not in text]  # Spark never chooses one.
    assert [text for text in texts if re.search(r"`(out|ranks|threads|device)\b", reworded(text))] == []
    assert [phrase for phrase in REWORDED if not any(phrase in text for text in texts)] == []


def test_a_rank_that_is_alone_is_described_as_the_watchdog_would():
    with pytest.raises(KeyError) as caught:
        {}["class"]
    failure = failure_in(f"{REPORT}RuntimeError: {marked(failure_of(caught.value, 0))}\n\tat org.apache")
    assert failure.keys() == KEYS
    error = as_error(failure, None)
    assert isinstance(error, RankError)
    assert re.match(r"(?s)rank 0 \(.*KeyError: 'class'.*was at test_failures\.py.*Traceback", str(error))


def test_bad_input_stays_one_sentence():
    error = as_error(failure_of(InputError("Choose another `out`."), 0), "logs")
    assert (type(error), str(error)) == (InputError, "Choose another store.")


@pytest.mark.parametrize(
    ("reason", "kind", "words"),
    [
        ("ExecutorLostFailure (executor 1)", "killed", "was lost. Spark says: ExecutorLostFailure"),
        ("Traceback (most recent call last):\nImportError: x", "error", "could not start: ImportError: x"),
    ],
)
def test_what_only_spark_saw(reason, kind, words):
    failure = failure_in(f"{REPORT}{reason}\n\tat org.apache")
    assert (failure.keys(), failure["kind"], failure["ranks"]) == (KEYS, kind, [1])
    assert str(as_error(failure, "logs")).startswith(f"rank 1 {words}")
