"""Fine-tune the pretrained MiniLM on raw text messages. It needs transformers and peft, and downloads the model.

Usage: python examples/sms_transformer.py SMSSpamCollection [full|lora] [FOLDER TO SAVE THE MODEL IN]
The data is Tiago A. Almeida's and José María Gómez Hidalgo's SMS Spam Collection.
"""

import sys

import pandas as pd
from pyspark.sql import SparkSession
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sparktrain as st
from sparktrain.torch import TorchModel

NAME = "sentence-transformers/all-MiniLM-L6-v2"
is_lora = sys.argv[2:3] == ["lora"]
tokenizer = AutoTokenizer.from_pretrained(NAME)  # It goes with the function, to the executors and into the saved model.


def tokenize(columns):
    return tokenizer(columns["text"], truncation=True, max_length=48)  # Each minibatch is padded for itself.


def build():
    module = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    if is_lora:  # Only small added matrices and the head train. Frozen tensors travel once, and not in every round.
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"]), module)
        module.classifier.requires_grad_(True)
    return module


spark = SparkSession.builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
table = pd.read_csv(sys.argv[1], sep="\t", names=["label", "text"], quoting=3)
train, test = spark.createDataFrame(table[table.index % 5 > 0]), spark.createDataFrame(table[::5])

master = st.ParameterAveragingTrainingMaster(num_workers=2)
fitted = master.fit(TorchModel(build, preprocess=tokenize), train, epochs=1)
metrics = fitted.evaluate(test)
print(f"Test accuracy: {metrics['accuracy']:.4f}\nTest auc: {metrics['auc']:.4f}")
print(fitted.predict(["See you at lunch?", "WINNER! Call 09061701461 now to claim your £900 prize"]))
if sys.argv[3:]:
    fitted.save(sys.argv[3])  # st.load(folder, trust=True) then takes raw text too.
