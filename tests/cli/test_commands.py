import csv
import json
import pickle
import re
import shlex

import graphs
import numpy as np
import pandas as pd
import pytest
from shoppers import events
from support import ROOT, blobs

import sparktrain as st
from sparktrain.cli.arguments import parse, parsers
from sparktrain.cli.main import main
from sparktrain.cli.training import _master
from sparktrain.errors import Message, in_flags, option

X, Y = blobs(200, width=2)
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "code": ["007", "=1+1"] * 100, "kind": ["@no", "yes"] * 100})


@pytest.fixture
def run(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        """The session's JVM has another working folder, so a word that starts with ./ is made absolute."""
        got = main([re.sub(r"^\./", f"{tmp_path}/", word) for word in shlex.split(line)])
        printed = capsys.readouterr()
        assert got == code, printed.err
        return printed.err if code else printed.out

    return run


@pytest.fixture(scope="module")
def model(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    TABLE.to_csv(folder / "rows.csv", index=False)
    flags = "--label KIND --categorical code --epochs 3 --validation 0.2 --model linear --report"
    assert not main(["train", f"{folder}/rows.csv", "--out", f"{folder}/model", *flags.split(), f"{folder}/r.html"])
    assert "<svg" in (folder / "r.html").read_text() or "<img" in (folder / "r.html").read_text()
    return folder / "model"


def test_a_column_splits_the_rows_also_when_it_is_dropped_or_unknown_to_the_model(run):
    days = pd.date_range("2024-01-01", periods=200).strftime("%Y-%m-%d")
    TABLE[["a", "kind"]].assign(shop=[f"s{row // 20}" for row in range(200)], day=days).to_csv("rows.csv", index=False)
    train = "train ./rows.csv --label kind --epochs 1 --averaging-frequency 1000"
    run(f"{train} --model linear --drop shop,day --validation-group SHOP --validation 0.2 --out groups")
    run(f"{train} --init-from groups --validation-time day --out latest")
    for name, words, rows in (("groups", "whole groups of 'shop'", 160), ("latest", "the latest by 'day'", 180)):
        fitted = st.load(name)
        assert words in fitted.config["validation"] and (fitted.feature_names, fitted.config["rows"]) == (["a"], rows)
    assert "must be a fraction" in run(f"{train} --validation-time day --validation other.csv --out x", code=2)
    assert "Leave one out" in run(f"{train} --validation-time day --validation-group shop --out x", code=2)


@pytest.mark.ecosystem
def test_counts_with_an_exposure_and_quantiles_are_trained_and_predicted(run):
    rows = TABLE[["a"]].assign(years=1 + Y, claims=(1 + Y) * (X[:, 0] > 1))
    rows.to_csv("rows.csv", index=False)
    for name, flags in (("counts", "poisson --exposure YEARS"), ("levels", "quantile --quantiles 0.1,0.9")):
        run(f"train ./rows.csv --label claims --epochs 1 --out {name} --loss {flags}")
        run(f"predict {name} ./rows.csv --out ./{name}.parquet")
        predicted = pd.read_parquet(f"{name}.parquet").prediction.tolist()
        np.testing.assert_allclose(predicted, st.load(name).predict(rows), atol=1e-5)
    assert st.load("counts").feature_names == ["a"] and len(predicted[0]) == 2


@pytest.mark.ecosystem
def test_the_default_is_the_network_for_tables_and_only_a_flag_chooses_the_mlp(run):
    TABLE.to_csv("rows.csv", index=False)
    line = (
        "train ./rows.csv --label kind --drop code --epochs 1 --out model --overwrite --json --resume --checkpoint-dir"
    )
    assert json.loads(run(f"{line} new --patience 2"))["model"].startswith("TabularClassifier")
    sized = json.loads(run(f"{line} sized --hidden-layers 4"))["model"]
    assert sized.startswith("TabularClassifier(hidden_layer_sizes=(4,)")
    assert json.loads(run(f"{line} old --model mlp"))["model"].startswith("MLPClassifier")
    assert "is of another fit" in run(f"{line} old", 2)


def test_evaluate_agrees_with_the_library_whatever_the_spelling(run, model, tmp_path):
    TABLE.assign(kind=TABLE.kind.str.upper() + ".").rename(columns=str.upper).to_csv("rows.csv", sep=";", index=False)
    printed = json.loads(run(f"evaluate {model} ./rows.csv --json --report r.html"))
    expected = st.load(model).evaluate(TABLE)
    assert "Evaluation on the given rows" in (tmp_path / "r.html").read_text()
    assert printed["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert printed["accuracy"] == expected["accuracy"] > 0.9


def test_the_command_python_and_onnx_match_letter_case_alike(run, tmp_path):
    pd.DataFrame({"city": ["Oslo", "Perú", "Oslo", "Peru\u0301"] * 25, "label": ["A", "b"] * 50}).to_csv(
        "rows.csv", index=False
    )
    (rows := pd.DataFrame({"city": ["OSLO", "perU\u0301.", "Bern"]})).to_csv("new.csv", index=False)
    line = "train ./rows.csv --model linear --epochs 3 --num-workers 1"
    run(f"{line} --out loose --validation ./rows.csv")
    run("predict loose ./new.csv --out ./loose.csv")
    fitted = st.load("loose")
    assert fitted.predict(rows)[:2].tolist() == ["A", "b"]
    np.testing.assert_allclose(pd.read_csv("loose.csv").probability_b, fitted.predict_proba(rows)[:, 1], atol=1e-6)
    session = graphs.session_of(fitted, tmp_path)
    graphs.assert_scores_alike(fitted, rows, graphs.run(session, graphs.feed(session, rows)))

    pd.DataFrame({"city": ["AA", "Aa", "Oslo"] * 30, "label": ["A", "a", "b"] * 30}).to_csv("rows.csv", index=False)
    assert "only in letter case" in run(f"{line} --out exact", 2)
    assert "only in letter case" in run("train ./rows.csv --init-from loose --out exact", 2)
    run(f"{line} --out exact --keep-case")
    assert st.load("exact").classes == ["A", "a", "b"]
    assert "'OSLO', which differs from 'Oslo'" in run("predict exact ./new.csv --out ./exact.csv", 2)
    run("predict exact ./new.csv --out ./exact.csv --merge-case")
    assert pd.read_csv("exact.csv").prediction[0] == "b"
    assert list(pd.read_csv("exact.csv"))[2:] == ["probability_0_A", "probability_1_a", "probability_2_b"]


def test_nested_json_is_read_by_its_paths(run, tmp_path):
    rows = [{"home": {"city": city, "id": 1}, "outcome": {"y": city == "Oslo"}} for city in ["Oslo", "Lima"] * 30]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("train ./rows.jsonl --label outcome.y --drop home.id --model linear --epochs 3 --num-workers 1 --out model")
    run("predict model ./rows.jsonl --out ./out.jsonl")
    assert st.load("model").feature_names == ["home.city=Lima", "home.city=Oslo"]
    for row, line in zip(rows, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        scored = json.loads(line)
        assert scored == {**row, "prediction": row["outcome"]["y"], "probability": scored["probability"]}


def test_predict_keeps_the_input_and_its_text_stays_text(run, model, tmp_path):
    rows = TABLE.drop(columns="kind").assign(**{"=note": "two\nlines, quoted", "debt": -5})
    rows.to_csv("rows.csv", index=False)
    run(f"predict {model} ./rows.csv --out ./out.csv")
    header, *written = csv.reader((tmp_path / "out.csv").open(newline=""))
    assert header == ["a", "b", "code", "'=note", "debt", "prediction", "probability_@no", "probability_yes"]
    assert [row[2:5] for row in written[:2]] == [[code, "two\nlines, quoted", "-5"] for code in ("007", "'=1+1")]
    assert [row[5] for row in written] == [each.replace("@", "'@") for each in st.load(model).predict(rows)]
    assert "--overwrite" in run(f"predict {model} ./rows.csv --out ./out.csv", 2)
    assert "own input" in run(f"predict {model} ./r*.csv --out ./rows.csv --overwrite", 2)


def test_a_failed_predict_leaves_the_earlier_output(run, model, tmp_path):
    TABLE.to_parquet("good.parquet")
    TABLE.assign(a=float("inf")).to_parquet("bad.parquet")
    run(f"predict {model} ./good.parquet --out ./out")
    assert "'a'" in run(f"predict {model} ./bad.parquet --out ./out --overwrite", 2)
    assert list(pd.read_parquet("out")) == [*TABLE, "prediction", "probability"]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["bad.parquet", "good.parquet", "out"]


def test_a_warm_start_on_a_catalog_table(run, model, spark):
    spark.createDataFrame(TABLE).createOrReplaceTempView("more_rows")
    printed = json.loads(run(f"train more_rows --init-from {model} --out ./more --epochs 1 --json"))
    assert printed["loss"] < st.load(model).history[0]["loss"]


def test_a_config_file_sets_flags_and_options_and_flags_win(run, tmp_path):
    (tmp_path / "rows").write_text("".join(f"{a + b} 1:{a} 2:{b}\n" for a, b in X))
    config = {"epochs": 9, "hidden-layers": [4], "batch_size": 10, "optimizer": {"type": "SGD", "learning_rate": 0.01}}
    (tmp_path / "job.json").write_text(json.dumps({**config, "out": "model"}))
    run("train ./rows --config job.json --epochs 2 --validation ./rows")
    fitted = st.load("model")
    assert (len(fitted.history), fitted.config["batch_size"], fitted.config["optimizer"]["type"]) == (2, 10, "SGD")
    assert list(fitted.model.hidden_layer_sizes) == [4]
    assert "val_rmse" in fitted.history[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("./absent.csv --out new", "absent.csv is not a file"),
        ("./rows.csv --label knd --out new", "Did you mean 'kind'"),
        ("./rows.csv --label kind --drop code --task regression --out new", "'kind' .*'@no'"),
        ("./rows.csv --out rows.csv/model", "cannot be written"),
        ("./rows.csv --out .", "--overwrite"),
        ("./rows.csv --out new --model tabular --l2 1", "--l2 is not for --model tabular"),
        ("./rows.csv --out new --l2 1", "--l2 is not for --model tabular, the default.*pass --model mlp"),
        ("./rows.csv --out new --resume", "--checkpoint-dir"),
        ("./rows.csv --out new --config typo.json", "Did you mean 'epochs'"),
        ("./rows.csv --out new --report hdfs:/r.html", "local file"),
        ("./rows.csv --out new --exchange parameter-server --learning-rate 0", "--learning-rate is not for --exchange"),
        ("./rows.csv --out new --config servers.json", "'num_servers' in --config .* not for --exchange tree"),
        ("./rows.csv --out new --init-from .", "that sparktrain train wrote"),
    ],
)
def test_a_mistake_gets_a_message_and_no_output(run, tmp_path, flags, message):
    TABLE.to_csv("rows.csv", index=False)
    (tmp_path / "typo.json").write_text('{"epocs": 3}')
    (tmp_path / "servers.json").write_text('{"num_servers": 3}')
    assert re.search(message, run(f"train {flags}", 2))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("config", sorted((ROOT / "conf/jobs").glob("*.json")), ids=lambda path: path.name)
def test_the_example_configs_make_a_master(config):
    master = _master(parse(["train", "data", "--out", "model", "--config", str(config)]))
    given = json.loads(config.read_text())
    assert master.num_workers == given["num_workers"]


def test_every_flag_has_help():
    assert all(action.help for command in parsers()[1].values() for action in command._actions)


@pytest.mark.parametrize(
    ("columns", "flags", "advice"),
    [
        (
            {"x": [f"v{at}" for at in range(10_001)]},
            "--model mlp",
            "pass --hash-features 'x'. If it is a row id, leave it",
        ),
        ({"x": [["a"], ["b"]]}, "--model mlp", "Pass --hash-features 'x', or leave it out with --drop."),
        ({"x": ["a" * 10_001, "b"]}, "", "pass --hash-features 'x', or filter out such rows."),
        ({"x": 1, "label": range(2_001)}, "--task classification", "pass --task regression; otherwise"),
        ({"x": 1, "label": ["a", "b"]}, "--task regression", "Cast it, or pass --task classification."),
    ],
    ids=["many categories", "lists of words", "long text", "many classes", "text as a target"],
)
def test_the_librarys_advice_names_flags(run, columns, flags, advice):
    rows = pd.DataFrame(columns)
    rows.assign(label=rows.get("label", rows.index % 2)).to_parquet("rows.parquet")
    assert advice in run(f"train ./rows.parquet --out new --num-workers 1 {flags}", 2)


@pytest.mark.parametrize(
    ("exchange", "message"),
    [
        ("allreduce", "error: --exchange allreduce runs all .* Use --exchange tree, or lower"),
        ("parameter-server", "error: The parameter server runs all .* Use --exchange tree, which runs anywhere, or"),
    ],
)
def test_too_few_slots_names_the_flag_for_another_exchange(run, exchange, message):
    TABLE.to_parquet("rows.parquet")
    flags = f"--label kind --exchange {exchange} --num-workers 50"
    assert re.search(message, run(f"train ./rows.parquet --out new {flags}", 1))


def test_a_warning_names_flags_and_leaves_the_users_own_words(spark, tmp_path, capsys):
    pd.DataFrame({"trust=True": range(40), "label": [0, 1] * 20}).to_parquet(tmp_path / "rows.parquet")
    assert not main(["train", f"{tmp_path}/rows.parquet", "--out", f"{tmp_path}/new", "--epochs", "1"])
    assert re.search("warning: Column 'trust=True' .* so pass --drop if it is one", capsys.readouterr().err)


def test_a_pickled_error_keeps_its_class_and_both_wordings():
    inner = Message(option("resume", True), " or ", option("exchange", "tree"), " or ", option("hash_features"))
    error = pickle.loads(pickle.dumps(st.DataError(Message("Pass ", inner, "."))))
    assert type(error) is st.DataError
    assert str(error) == 'Pass resume=True or exchange="tree" or hash_features=.'
    assert in_flags(error) == "Pass --resume or --exchange tree or --hash-features."


@pytest.mark.spark
def test_the_flags_of_losses_labels_and_constraints_reach_the_model(run):
    rows = TABLE.assign(cost=np.exp(TABLE.a), up=(TABLE.a > 0) * 1, down=(TABLE.b > 0) * 1, search=TABLE.index // 5)
    rows.drop(columns="code").to_csv("rows.csv", index=False)
    train = "train ./rows.csv --epochs 1 --averaging-frequency 1000 --num-workers 1"
    run(f"{train} --label cost --loss tweedie --power 1.2 --increasing A --decreasing b --out tweedie")
    run(f"{train} --label up,DOWN --model linear --out flags")
    run(f"{train} --label up --query search --out ranker")
    assert st.load("tweedie").model == st.TabularRegressor(loss="tweedie", power=1.2, monotone={"a": 1, "b": -1})
    assert st.load("flags").classes == ["up", "down"]
    assert "ndcg" in json.loads(run("evaluate ranker ./rows.csv --json"))
    segments = json.loads(run("evaluate tweedie ./rows.csv --by KIND --json"))
    assert [(own["kind"], own["examples"]) for own in segments] == [("@no", 100), ("yes", 100)]
    assert 'delta is for loss="huber"' in run(f"{train} --delta 2 --out x", code=2)
    assert "--query is not for --model mlp" in run(f"{train} --query search --model mlp --out x", code=2)


@pytest.mark.spark
def test_a_log_of_events_is_trained_on_and_recommended_for(run):
    log = events(60).assign(step=lambda rows: "2024-01-0" + (rows.step + 1).astype(str))
    log.to_csv("log.csv", index=False)
    pd.DataFrame({"ITEM": ["item 3", "item 14", "fresh"], "shelf": "shelf 1"}).to_csv("stock.csv", index=False)
    run("train ./log.csv --user user --item Item --order step --describe shelf --epochs 1 --num-workers 1 --out model")
    run("recommend model ./log.csv -k 2 --items ./stock.csv --exclude-history --out ./lists.csv")
    stock, dated = pd.read_csv("stock.csv").rename(columns=str.lower), log.assign(step=pd.to_datetime(log.step))
    expected = st.load("model").recommend(k=2, history=dated, exclude=dated, items=stock)
    found, expected = (
        own.sort_values(["user", "rank"], ignore_index=True) for own in (pd.read_csv("lists.csv"), expected)
    )
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, check_dtype=False)
    assert "needs both --user and --item" in run("train ./log.csv --user user --out other", code=2)
