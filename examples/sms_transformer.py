"""Fine-tune the pretrained MiniLM on text messages through Spark. It needs transformers, and downloads the model.

Usage: python examples/sms_transformer.py SMSSpamCollection
The data is Tiago A. Almeida's and José María Gómez Hidalgo's SMS Spam Collection.
"""

import sys

import pandas as pd
from pyspark.sql import SparkSession
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sparktrain as st
from sparktrain.torch import TorchModel

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def build():
    module = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    for part in (module.bert.embeddings, *module.bert.encoder.layer[:3]):
        part.requires_grad_(False)  # Frozen tensors travel once, and not in every round.
    return module


spark = SparkSession.builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
table = pd.read_csv(sys.argv[1], sep="\t", names=["label", "text"], quoting=3)
tokens = AutoTokenizer.from_pretrained(NAME)(table["text"].tolist(), truncation=True, max_length=48)
table = table.assign(ids=tokens["input_ids"], mask=tokens["attention_mask"])  # Each minibatch is padded for itself.
train, test = spark.createDataFrame(table[table.index % 5 > 0]), spark.createDataFrame(table[::5])

optimizer = st.AdamW(learning_rate=st.WarmUp(st.LinearDecay(3e-4)), clip_norm=1.0)
master = st.ParameterAveragingTrainingMaster(num_workers=2, batch_size=16, averaging_frequency=35, optimizer=optimizer)
fitted = master.fit(TorchModel(build), train, features={"input_ids": "ids", "attention_mask": "mask"}, epochs=1)
print(f"Test accuracy: {fitted.evaluate(test)['accuracy']:.4f}")
