"""Classify PNG files that Spark's binaryFile source reads, with augmentation. It needs Pillow and scikit-learn.

It first writes scikit-learn's handwritten digits as files, in a folder for each class.
"""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from sklearn.datasets import load_digits
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel


def decode(columns, random):
    images = np.stack([np.asarray(Image.open(io.BytesIO(each)).convert("L")) for each in columns["content"]]) / 255
    if random is not None:  # It is None in validation and in predictions.
        images = images * random.uniform(0.7, 1.3, (len(images), 1, 1)) + random.normal(0, 0.05, images.shape)
    return images[:, None]


def build():
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))


spark = SparkSession.builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
with tempfile.TemporaryDirectory() as folder:
    digits = load_digits()
    for number, (image, digit) in enumerate(zip(digits.images[:1000], digits.target, strict=False)):
        file = Path(folder, "train" if number % 7 else "test", str(digit), f"{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).save(file)

    def read(part):
        files = spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(f"{folder}/{part}")
        return files.withColumn("label", F.element_at(F.split("path", "/"), -2)).coalesce(2)

    model = TorchModel(build, preprocess=decode)
    fitted = st.ParameterAveragingTrainingMaster().fit(model, read("train"), features="content", epochs=5)
    print(f"Test accuracy: {fitted.evaluate(read('test'))['accuracy']:.4f}")
    print(f"{file.name} shows a {digit}, and is taken for a {fitted.predict({'content': file.read_bytes()})[0]}")
