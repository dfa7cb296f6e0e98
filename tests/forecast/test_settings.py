import json
import logging

import numpy as np
import pytest

import instep
from instep._cli.main import build_parser
from instep._cli.train_flags import given_settings
from instep._forecast.config.files import read_config
from instep._forecast.config.request import Request
from instep._forecast.config.settings import Settings

TOML = (
    '# café\ndata = "a.csv"\nbatch-size = 64\nlr = 0.01\nanchor = false\nsplit = "8,1,1"\ncolumns = ["x"]\n'
)


def from_flags(*words):
    args = build_parser(["train"]).parse_args(["train", *map(str, words)])
    return Request.gather(args.data, args.config, given_settings(args))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_flags_toml_and_python_give_the_same_settings(tmp_path, encoding):
    (tmp_path / "job.toml").write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    flags = from_flags(
        *["a.csv", "--batch-size", "64", "--lr", "0.01", "--no-anchor", "--split", "8,1,1", "--columns", "x"]
    )
    python = {"batch_size": np.int64(64), "lr": 0.01, "anchor": False, "split": [8, 1, 1], "columns": ["x"]}
    assert flags == from_flags("--config", tmp_path / "job.toml") == Request.gather("a.csv", None, python)
    assert Settings.from_mapping(json.loads(json.dumps(flags.settings.to_mapping()))) == flags.settings


def test_flags_win_over_the_file(tmp_path):
    (tmp_path / "job.toml").write_text(TOML)
    request = from_flags("b.csv", "--config", tmp_path / "job.toml", "--anchor", "--batch-size", "auto")
    settings = request.settings
    assert (request.data, settings.anchor, settings.batch_size, settings.lr) == (["b.csv"], True, None, 0.01)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epoch = 3", "no setting 'epoch'. Did you mean 'epochs'"),
        ('epochs = "3"', "epochs.*whole number"),
        ("epochs = true", "epochs.*whole number"),
        ("lookback = 0", "lookback.*1 or more"),
        ("lr = nan", "lr.*above 0"),
        ('model = "gru"', "model.*Choose from: .*lstm"),
        ('precision = "fp8"', "precision.*fp32, fp64"),
        ("split = [1, 2]", "split.*three numbers"),
        ("exact = 1", "exact.*true or false"),
        ("columns = 3", "columns"),
        ("time_column = 3", "time_column"),
        ("data = 3", "data.*path"),
        ("epochs = ", "not valid TOML.*line 1"),
    ],
)
def test_a_bad_config_names_the_file_the_key_and_what_would_work(tmp_path, line, message):
    (tmp_path / "job.toml").write_text(line + "\n")
    with pytest.raises(instep.InputError, match=rf"job\.toml.*{message}"):
        instep.train("a.csv", config=tmp_path / "job.toml")


def test_every_real_proxytsprd_config_is_read(real_data, caplog):
    paths = sorted((real_data / "proxytsprd").glob("*.json"))
    assert len(paths) == 13
    for path in paths:
        caplog.clear()
        with caplog.at_level(logging.INFO):
            settings = Settings.from_mapping(read_config(path)[1])
        assert path.name.startswith(settings.scaling + settings.model)
        assert (settings.framework == "tensorflow") == ("tf_" in path.name)
        assert settings.lr == (0.08 if settings.model == "lstm" else 0.0015)
        assert (settings.optimizer, settings.anchor, settings.rank_batch_size) == ("adagrad", False, 1024)
        windows = settings.series_rows - settings.lookback - settings.horizon - settings.leave_last + 1
        assert windows == {"grid": 1308, "climate": 580}[settings.scaling]
        assert caplog.text.count("model_info.tb_log_dir") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"info": {"app_name": "GridGRUProxyAppPT"}}, "info.app_name.*GridLSTMProxyAppPT"),
        ({"model_info": {"model_name": "GRU"}}, "model_info.model_name.*STGCN"),
        ({"model_info": []}, "model_info is.*an object"),
        ({"data_params": {"load_and_prep": {"n_rows": "1400"}}}, "load_and_prep.n_rows.*whole number"),
        (
            {"data_params": {"load_and_prep": {"ow_params": {"start_at": 61}}}},
            "ow_params.start_at.*must be 60",
        ),
    ],
)
def test_a_bad_proxytsprd_config_names_its_key(tmp_path, change, message):
    (tmp_path / "app.json").write_text(json.dumps({"info": {"app_name": "GridLSTMProxyAppPT"}} | change))
    with pytest.raises(instep.InputError, match=rf"app\.json.*{message}"):
        read_config(tmp_path / "app.json")
