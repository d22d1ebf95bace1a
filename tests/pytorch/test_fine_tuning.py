"""What "auto" chooses for a pretrained or a large module, and what its rounds send."""

import copy
import pickle
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from support import blobs, master, wrapper
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel, pretraining
from sparktrain.torch.networks.network import TorchNetwork
from sparktrain.training.worker import train_round

X, Y = blobs(600, width=32, classes=3)


def body(width=512):
    return nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())


@cache
def pretrained():
    torch.manual_seed(0)
    module = nn.Sequential(body(), nn.Linear(512, 8))
    optimizer = torch.optim.Adam(module.parameters(), 1e-3)
    for _ in range(100):
        x = torch.randn(64, 32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x), x[:, :8].argmax(1)).backward()
        optimizer.step()
    return module[0]


def chosen(module, **options):
    fitted = st.ParallelWrapper(num_workers=2, progress=False, **options).fit(TorchModel(module), (X, Y), epochs=1)
    return st.ParallelWrapper.from_config(fitted.config).optimizer, fitted


@pytest.mark.parametrize(
    "initialize",
    [nn.init.orthogonal_, nn.init.normal_, nn.init.uniform_, nn.init.eye_, nn.init.zeros_, nn.init.xavier_uniform_],
)
@pytest.mark.parametrize("width", [16, 50, 400])
def test_no_usual_initialization_passes_for_pretraining(initialize, width):
    torch.manual_seed(0)
    module = nn.Sequential(body(width), nn.LSTM(width, width), nn.Conv2d(width, width, 3), nn.Embedding(99, width))
    for weights in (own for own in module.parameters() if own.dim() == 2):
        initialize(weights)
    assert pretraining.of(module, {}).size == 0


def test_pretrained_layers_get_a_low_rate_and_new_ones_the_usual():
    size = 512 * 512
    new, _ = chosen(nn.Sequential(body(), nn.Linear(512, 3)))
    assert new.learning_rate.learning_rate.learning_rate == 0.003 and new.groups is None
    module = nn.Sequential(copy.deepcopy(pretrained()), nn.Linear(512, 3))
    tuned, fitted = chosen(module)
    rate, (group,) = tuned.learning_rate.learning_rate.learning_rate, tuned.groups
    assert rate == pytest.approx(0.5 * 2**0.5 / size**0.5, rel=0.05)
    assert group.names == ("1.*",) and group.rate_factor * rate == pytest.approx(0.003, rel=0.05)
    assert fitted.evaluate((X, Y))["accuracy"] > 0.95
    module[0].requires_grad_(False)
    assert chosen(module)[0] == new


class Faint(nn.Module):
    def forward(self, x):
        return x.tanh() / 20


def test_a_head_on_frozen_layers_gets_a_higher_rate_if_its_inputs_are_small():
    module = nn.Sequential(copy.deepcopy(pretrained()).requires_grad_(False), Faint(), nn.Linear(512, 3))
    optimizer, fitted = chosen(module)
    assert optimizer.groups == (st.ParameterGroup("2.*", rate_factor=10),)
    _, usual = chosen(module, optimizer=replace(optimizer, groups=None))
    assert fitted.evaluate((X, Y))["loss"] < usual.evaluate((X, Y))["loss"] / 2


def test_trained_adapters_of_a_high_rank_are_not_taken_for_the_pretrained_layers():
    import peft

    module = peft.get_peft_model(copy.deepcopy(pretrained()), peft.LoraConfig(r=64, target_modules=["2"]))
    for weights in (own for own in module.parameters() if own.requires_grad):
        weights.data += torch.outer(*map(torch.randn, weights.shape))
    assert pretraining.of(module, {})[:2] == (512 * 512, True)


def test_a_loaded_model_is_judged_by_its_saved_weights_and_not_by_the_module_that_takes_them(tmp_path):
    _, fitted = chosen(nn.Sequential(copy.deepcopy(pretrained()), nn.Linear(512, 3)))
    fitted.save(tmp_path / "model")
    loaded = st.load(tmp_path / "model", module=nn.Sequential(body(), nn.Linear(512, 3)))
    further = st.ParallelWrapper(num_workers=2, progress=False).fit(loaded, (X, Y), epochs=5)
    assert max(each["learning_rate"] for each in further.rounds) < 0.0015


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(300_000, 32), nn.Linear(32, 2048), nn.Linear(2048, 2)

    def forward(self, ids, ids_mask):
        return self.head((self.mix(self.words(ids)) * ids_mask[..., None]).sum(1))


def test_the_automatic_rounds_weigh_the_states_size_against_the_work():
    class Planned(st.Callback):
        def on_fit_start(self, context):
            context.stop()

    def rounds(module, length, rows):
        table = {"ids": [[1] * (length + row % 2) for row in range(rows)], "label": np.arange(rows) % 2}
        fitted = wrapper(callbacks=[Planned()]).fit(TorchModel(module), table, features={"ids": "ids"}, epochs=1)
        return -(-fitted.config["steps_per_epoch"] // fitted.config["averaging_frequency"])

    module = Wide()
    little, much = rounds(module, 4, 400), rounds(module, 400, 10_000)
    module.words.requires_grad_(False)
    assert little < much < rounds(module, 4, 400) == 10


class Counting(nn.Linear):
    """Its output depends on how often it has been called, which no state holds."""

    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + self.calls)


class CountingUnseen(nn.Linear):
    """It counts where neither an attribute's identity nor a tensor's version shows it."""

    def __init__(self, inputs, outputs, place):
        super().__init__(inputs, outputs)
        self.place, self.notes = place, {"calls": [0]}
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.notes["calls"][0] += self.training and self.place == "dict"
        self.calls.data.add_(self.training and self.place == "data")
        return super().forward(x) * (1 + self.notes["calls"][0] + self.calls.item())


class NotesItsMode(nn.Linear):
    """As Hugging Face's models do."""

    def train(self, mode=True):
        self.mode = "training" if mode else "inference"
        return super().train(mode)


class OnHost(st.DataSet):
    dense_bytes = None


def small_bert(inputs, outputs):
    import transformers

    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, num_labels=outputs))


class AroundBert(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.bert = small_bert(inputs, outputs)

    def forward(self, x):
        return self.bert(inputs_embeds=x.view(-1, 4, 8)).logits


@pytest.mark.parametrize(
    ("kind", "is_kept"),
    [
        *((kind, True) for kind in (nn.Linear, NotesItsMode, AroundBert, partial(CountingUnseen, place=None))),
        *((kind, False) for kind in (Counting, *(partial(CountingUnseen, place=own) for own in ("dict", "data")))),
    ],
)
def test_a_process_keeps_its_network_unless_a_round_changes_what_no_state_holds(kind, is_kept):
    trainer = wrapper(num_workers=1, optimizer=st.Adam())
    module = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(32), kind(32, 3))
    fitted = trainer.fit(TorchModel(module), (X, Y), epochs=1)
    with (job := trainer.trainers[0].replica.job).model.without_trained_values():
        job = pickle.loads(pickle.dumps(job))
    run = partial(train_round, job, fitted.state, job.schedule.rounds(1)[0], 0, {"train": OnHost(X, Y)})
    first, kept = pickle.loads(pickle.dumps(run())), job.idle.get(None)
    again = run()
    assert job.idle.get(None) is kept and (kept is not None) == is_kept
    for name in ("parameters", "buffers", "updater_state"):
        np.testing.assert_array_equal(getattr(first, name), getattr(again, name))


class WithTeacher(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.student, self.update = nn.Linear(32, 3), update
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        if self.training:
            self.update(self.teacher.weight, self.student.weight.detach())
        return self.student(x) + self.teacher(x)


@pytest.mark.parametrize(
    "update", [lambda old, new: old.data.lerp_(new, 0.01), lambda old, new: setattr(old, "data", (old + new) / 2)]
)
def test_a_frozen_parameter_that_the_module_updates_is_refused(update):
    with pytest.raises(st.DataError, match=r"changed the frozen parameter teacher\.weight.*register_buffer"):
        wrapper().fit(TorchModel(WithTeacher(update)), (X, Y), epochs=1)


def text_and_table(columns, random=None):
    return {"letters": [[ord(letter) - 96 for letter in text] for text in columns["text"]]}


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.head = nn.Embedding(27, 4), nn.LazyLinear(4)

    def forward(self, letters, letters_mask, table):
        return self.head(torch.cat([(self.letters(letters) * letters_mask[..., None]).sum(1), table], 1))


def mixed(rows=200):
    """The class needs both the text and the table."""
    at = np.arange(rows)
    table = {"text": np.array(["no", "yes"])[at % 2], "price": 1000.0 + at // 2 % 2 * 500 + at % 7}
    return pd.DataFrame({**table, "city": np.array(["x", "y", None])[at % 3], "label": at % 4})


MIXED = {"table": ["price", "city"], "preprocess": "text"}


@pytest.mark.parametrize("function", [text_and_table, lambda columns: text_and_table(columns)])
def test_preprocess_combines_with_encoded_columns(function, tmp_path):
    import onnxruntime

    trainer, table = wrapper(optimizer=st.Adam(learning_rate=0.05)), mixed()
    fitted = trainer.fit(TorchModel(Both, preprocess=function), table, features=MIXED, validation=0.2, epochs=5)
    assert (fitted.predict(table) == table.label).all()
    assert fitted.predict({"text": "yes", "price": 1502, "city": "new"}) == [3]
    encoded = fitted.encode(table).features["table"]
    assert encoded.shape[1] > 2 and abs(encoded[:, 0].std() - 1) < 0.1
    importance = fitted.feature_importance(table)
    assert min(importance["text"], importance["price"]) > 10 * abs(importance["city"])
    graph = onnxruntime.InferenceSession(fitted.to_onnx(tmp_path / "model.onnx", preprocessed=True))
    assert (graph.run(["prediction"], fitted.onnx_inputs(table))[0] == table.label).all()
    fitted.save(tmp_path / "model")
    further = trainer.fit(st.load(tmp_path / "model", trust=True), table, epochs=1)
    assert further.evaluate(table)["loss"] < fitted.evaluate(table)["loss"]


def test_a_time_beside_preprocess_still_splits_the_validation_rows():
    table = mixed(2000).assign(day=pd.date_range("2026-01-01", periods=2000, freq="D"))
    model, features = TorchModel(Both, preprocess=text_and_table), {**MIXED, "table": ["price", "day"]}
    plain = wrapper(batch_size=500).fit(st.MLPClassifier(), table, features=["price", "day"], validation=0.2, epochs=1)
    fitted = wrapper(batch_size=500).fit(model, table, features=features, validation=0.2, epochs=1)
    assert "day" in plain.config["validation"] and fitted.config["validation"] == plain.config["validation"]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"letters": "text", "table": ["price"]}, "Put them under the key 'preprocess'"),
        ({"preprocess": "text", "letters": ["price"]}, "features has that key too"),
    ],
)
def test_a_dict_of_features_must_tell_the_functions_columns_from_the_others(features, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrapper().fit(TorchModel(Both, preprocess=text_and_table), mixed(), features=features)


@pytest.mark.spark
def test_on_spark_preprocess_combines_with_encoded_columns(spark):
    frame, trainer = (
        spark.createDataFrame(mixed()),
        master(optimizer=st.Adam(learning_rate=0.1), averaging_frequency=99),
    )
    fitted = trainer.fit(TorchModel(Both, preprocess=text_and_table), frame, features=MIXED, epochs=3)
    assert fitted.transform(frame).where("prediction != label").count() == 0


def test_hugging_faces_models_run_long_and_short_rows_apart_and_take_the_same_step(monkeypatch):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 192, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    module, shapes, run = transformers.BertForSequenceClassification(config), [], TorchNetwork.run
    table = {"ids": [[1 + row % 7] * (60 if row == 3 else 2 + row % 2) for row in range(10)], "label": [0, 1] * 5}

    def noting(self, features, **mode):
        shapes.extend([features.features["input_ids"].shape] * mode.get("is_training", False))
        return run(self, features, **mode)

    def fit(**options):
        trainer = wrapper(num_workers=1, optimizer=st.SGD(learning_rate=0.1))
        return trainer.fit(TorchModel(module, **options), table, features={"input_ids": "ids"}, epochs=1)

    monkeypatch.setattr(TorchNetwork, "run", noting)
    apart, whole = fit(), fit(loss=lambda logits, labels: nn.functional.cross_entropy(logits, labels))
    assert shapes == [(1, 60), (9, 3), (10, 60)]  # The user's own loss may compare the rows.
    np.testing.assert_allclose(apart.flat_parameters, whole.flat_parameters, atol=1e-6)
