"""Modules that return their own loss, and the probabilities and perplexity of tokens."""

import copy
import math

import numpy as np
import pytest
import torch
from support import blobs, master, wrapper
from torch import nn
from torch.nn import functional as F

import sparktrain as st
from sparktrain.torch import TorchModel
from sparktrain.torch.networks import unlabelled

ONE = {"num_workers": 1, "shuffle_limit": 0, "optimizer": st.SGD(learning_rate=0.1)}
X = blobs(60)[0]
_random = np.random.default_rng(0)
IDS = [(start + np.arange(length)) % 39 + 1 for start, length in _random.integers(1, 12, (40, 2))]
TEXTS = [" ".join(map(str, row)) for row in IDS]


def gpt():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


class Bigrams(nn.Module):
    """A language model of the user's own, which returns a tuple."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.next = nn.Embedding(40, 40)

    def forward(self, input_ids, input_ids_mask):
        logits, kept = self.next(input_ids), input_ids_mask[:, 1:]
        return logits, F.cross_entropy(logits[:, :-1][kept], input_ids[:, 1:][kept])


def tokens(columns):
    ids = [[int(word) for word in text.split()] for text in columns["text"]]
    return {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}


def with_labels(columns):
    return {**(arrays := tokens(columns)), "labels": arrays["input_ids"]}


def padded_to_twelve(columns):
    return {name: [row + [0] * (12 - len(row)) for row in rows] for name, rows in tokens(columns).items()}


def token_losses(module, rows):
    """Each row runs alone, so that nothing is padded."""
    found = []
    for row in map(torch.tensor, rows):
        logits = module.next(row) if isinstance(module, Bigrams) else module(row[None]).logits[0]
        found.append(F.cross_entropy(logits[:-1], row[1:], reduction="none"))
    return torch.cat(found)


@pytest.mark.parametrize(
    ("build", "options", "features"),
    [
        (gpt, {}, {"input_ids": "ids"}),
        (gpt, {"preprocess": tokens, "micro_batch_size": 3}, "text"),
        (gpt, {"preprocess": with_labels}, "text"),
        (gpt, {"preprocess": padded_to_twelve}, "text"),
        (Bigrams, {"micro_batch_size": 1}, {"input_ids": "ids"}),
    ],
)
def test_a_language_model_follows_a_plain_loop_and_has_its_perplexity(build, options, features, tmp_path):
    table, module = {"ids": IDS, "text": TEXTS}, build()
    model = TorchModel(module, **options)
    fitted = wrapper(**ONE).fit(model, table, features=features, label=None, validation=table, epochs=2)

    optimizer = torch.optim.SGD((module := copy.deepcopy(module)).parameters(), lr=0.1)
    for start in [*range(0, 40, 10)] * 2:
        optimizer.zero_grad()
        token_losses(module, IDS[start : start + 10]).mean().backward()
        optimizer.step()
    torch.testing.assert_close(fitted.to_torch().state_dict(), module.state_dict(), rtol=0, atol=1e-5)
    losses = token_losses(module, IDS).detach()
    expected = {"loss": float(losses.mean()), "perplexity": math.exp(losses.mean()), "tokens": len(losses)}
    assert fitted.history[-1]["val_perplexity"] == pytest.approx(expected["perplexity"], rel=1e-5)
    fitted.save(tmp_path / "model")
    for own in (fitted, st.load(tmp_path / "model", module=TorchModel(build(), **options))):
        assert own.evaluate(table) == pytest.approx({**expected, "examples": 40}, rel=1e-5)
    assert wrapper(**ONE).fit(own, table, epochs=1).evaluate(table)["loss"] < expected["loss"]
    assert "perplexity" in fitted.report(tmp_path / "report.html", table).read_text().lower()
    with pytest.raises(TypeError, match="fitted with label=None, and so has no predictions"):
        fitted.predict(table)


def test_a_language_model_never_holds_more_logits_than_its_limit(monkeypatch):
    monkeypatch.setitem(unlabelled._MOST_LOGITS, "cpu", 1000)
    sizes, module = [], gpt()
    module.lm_head.register_forward_hook(lambda layer, given, logits: sizes.append(logits.numel()) and None)
    fitted = wrapper(**ONE).fit(TorchModel(module), {"ids": IDS}, features={"input_ids": "ids"}, label=None, epochs=1)
    assert max(sizes[-20:]) <= 1000
    sizes.clear()
    metrics = fitted.evaluate({"ids": IDS})
    assert max(sizes) <= 1000 and len(sizes) == 20
    assert metrics["loss"] == pytest.approx(token_losses(fitted.to_torch(), IDS).mean().item(), rel=1e-5)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)

    def forward(self, x):
        code = self.down(x)
        return {"code": code, "loss": (self.up(code) - x).square().mean(1)}


def test_an_autoencoder_takes_weights_and_predicts_what_output_picks(tmp_path):
    import onnxruntime

    table, module = {"x": X, "w": np.arange(60) % 3}, Autoencoder()
    model = TorchModel(module, output="code", micro_batch_size=4)
    fitted = wrapper(**ONE).fit(model, table, label=None, sample_weight="w", epochs=1)
    optimizer, x, w = torch.optim.SGD(module.parameters(), lr=0.1), torch.tensor(X), torch.tensor(table["w"])
    for rows in torch.arange(60).split(10):
        optimizer.zero_grad()
        (module(x[rows])["loss"] * w[rows]).mean().backward()
        optimizer.step()
    expected = {name: own.detach().numpy() for name, own in module(x).items()}
    np.testing.assert_allclose(fitted.predict({"x": X}), expected["code"], atol=1e-5)
    np.testing.assert_allclose(fitted.predict({"x": X[0]}), expected["code"][:1], atol=1e-5)
    assert fitted.evaluate({"x": X}) == pytest.approx({"loss": expected["loss"].mean(), "examples": 60}, rel=1e-4)
    graph = onnxruntime.InferenceSession(fitted.to_onnx(tmp_path / "model.onnx"))
    np.testing.assert_allclose(graph.run(None, fitted.onnx_inputs({"x": X}))[0], expected["code"], atol=1e-5)


class Towers(nn.Module):
    def __init__(self, vocabulary_sizes):
        super().__init__()
        self.users, self.items = (nn.Embedding(vocabulary_sizes[name], 8) for name in ("user", "item"))

    def forward(self, user, item):
        return F.cross_entropy(self.users(user) @ self.items(item).T, torch.arange(len(user)))


def test_two_towers_learn_from_the_other_rows_of_a_minibatch():
    pairs = {"user": [f"u{row % 20}" for row in range(400)], "item": [f"i{row * 7 % 20}" for row in range(400)]}
    columns = {"features": {"user": "user", "item": "item"}, "label": None}
    fitted = wrapper(optimizer=st.Adam(learning_rate=0.1)).fit(TorchModel(Towers), pairs, epochs=4, **columns)
    users, items = (fitted.embeddings(name).to_pydict() for name in ("user", "item"))
    best = np.argmax(np.array(users["vector"]) @ np.array(items["vector"]).T, axis=1)
    assert [items["id"][at] for at in best] == [f"i{int(user[1:]) * 7 % 20}" for user in users["id"]]
    with pytest.raises(st.DataError, match="micro_batch_size would change the loss"):
        wrapper().fit(TorchModel(Towers, micro_batch_size=4), pairs, **columns)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_language_models_first_rows_may_have_no_token_to_learn_or_no_other(reverse):
    def only_long_rows(columns):
        ids = (arrays := tokens(columns))["input_ids"]
        return {**arrays, "labels": [row if len(row) > 9 else [-100] * len(row) for row in ids]}

    table, long = {"text": sorted(TEXTS, key=len, reverse=reverse)}, [row for row in IDS if len(row) > 9]
    fitted = wrapper(**ONE).fit(TorchModel(gpt(), preprocess=only_long_rows), table, label=None, epochs=1)
    expected = token_losses(fitted.to_torch(), long)
    assert fitted.evaluate(table)["perplexity"] == pytest.approx(math.exp(expected.mean()), rel=1e-4)


def test_a_trained_prompt_has_a_perplexity_over_all_the_tokens():
    import peft

    module = peft.get_peft_model(gpt(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model, table = TorchModel(module, preprocess=tokens, micro_batch_size=3), {"text": TEXTS}
    fitted = wrapper(**ONE).fit(model, table, label=None, epochs=1)
    trained, rows = fitted.to_torch(), [torch.tensor(row)[None] for row in IDS]
    total = sum(trained(input_ids=row, labels=row).loss.item() * row.numel() for row in rows)
    assert fitted.evaluate(table)["perplexity"] == pytest.approx(math.exp(total / sum(map(len, IDS))), rel=1e-4)


def test_a_column_named_label_does_not_become_a_feature_unasked():
    with pytest.raises(ValueError, match="the column 'label' would be a feature"):
        wrapper().fit(TorchModel(Autoencoder()), blobs(60), label=None)


class CountsPadding(Bigrams):
    def forward(self, input_ids):
        return F.cross_entropy(self.next(input_ids).mT, input_ids.roll(1, 1).clamp(min=0))


class Detached(Autoencoder):
    def forward(self, x):
        return super().forward(x)["loss"].detach()


@pytest.mark.parametrize(
    ("model", "features", "message"),
    [
        (
            lambda: TorchModel(nn.Linear(4, 2)),
            "x",
            r"must return its loss, but it returns a Tensor of the shape \(2, 2",
        ),
        (lambda: TorchModel(Detached()), "x", "loss has no gradient"),
        (lambda: TorchModel(Autoencoder(), loss=nn.MSELoss()), "x", "label=None is for a TorchModel without loss="),
        (lambda: TorchModel(CountsPadding()), {"input_ids": "ids"}, "padding changes the module's own loss"),
        (lambda: TorchModel(gpt(), output="logits"), {"input_ids": "ids"}, "one vector of a fixed length"),
    ],
)
def test_a_module_that_would_learn_something_else_is_refused(model, features, message):
    with pytest.raises(ValueError, match=message):
        wrapper().fit(model(), {"x": X[:40], "ids": IDS}, features=features, label=None)


class Tagger(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids)


def tagged(classes):
    table = {"ids": IDS, "tags": [row % max(classes, 2) for row in IDS]}
    model = TorchModel(Tagger(40, classes))
    return wrapper().fit(model, table, features={"ids": "ids"}, label={"tag": "tags"}, epochs=1), table


@pytest.mark.parametrize("classes", [1, 3])
def test_each_token_gets_its_probabilities(classes, tmp_path):
    import onnxruntime

    fitted, table = tagged(classes)
    logits = fitted.to_torch().weight.detach()
    expected = (logits if classes > 1 else torch.cat([0 * logits, logits], 1)).softmax(1).numpy()
    fitted.save(tmp_path / "model")
    found = st.load(tmp_path / "model", module=Tagger(40, classes)).predict_proba(table)["tag"]
    for row, own in zip(IDS, found, strict=True):
        np.testing.assert_allclose(np.stack(own), expected[row], atol=1e-6)
    graph = onnxruntime.InferenceSession(fitted.to_onnx(tmp_path / "model.onnx"))
    (served,) = graph.run(["probability.tag"], fitted.onnx_inputs({"ids": IDS[:1]}))
    np.testing.assert_allclose(served[0], expected[IDS[0]], atol=1e-6)


def test_labels_from_a_whole_vocabulary_get_a_perplexity_and_no_probabilities():
    fitted, table = tagged(5000)
    ids = torch.tensor(np.concatenate(IDS))
    expected = F.cross_entropy(fitted.to_torch()(ids), ids).exp().item()
    assert fitted.evaluate(table)["tag_perplexity"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(TypeError, match="at most 32,768 probabilities"):
        fitted.predict_proba(table)


@pytest.mark.spark
def test_on_spark_language_models_are_evaluated_and_vectors_and_probabilities_are_columns(spark):
    rows = [(row.tolist(), text, x.tolist()) for row, text, x in zip(IDS, TEXTS, X, strict=False)]
    frame, trainer = spark.createDataFrame(rows, ["ids", "text", "x"]), master(averaging_frequency=10)
    fitted = trainer.fit(TorchModel(Bigrams), frame, features={"input_ids": "ids"}, label=None, epochs=1)
    expected = token_losses(fitted.to_torch(), IDS).mean().exp().item()
    assert fitted.evaluate(frame)["perplexity"] == pytest.approx(expected, rel=1e-5)

    fitted = trainer.fit(TorchModel(Autoencoder, output="code"), frame, features="x", label=None, epochs=1)
    codes = [row.prediction for row in fitted.transform(frame).collect()]
    np.testing.assert_allclose(codes, fitted.to_torch()(torch.tensor(X[:40]))["code"].detach(), atol=1e-5)

    fitted = tagged(3)[0]
    for row in fitted.transform(frame).collect():
        np.testing.assert_allclose(
            row.probability.tag, fitted.to_torch().weight.softmax(1)[row.ids].detach(), atol=1e-6
        )
