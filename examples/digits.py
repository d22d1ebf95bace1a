"""Train a network on scikit-learn's handwritten digits, with a Spark that runs inside this process."""

import warnings

from pyspark.sql import SparkSession
from sklearn.datasets import load_digits

import sparktrain as st

warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
spark = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false").getOrCreate()
spark.sparkContext.setLogLevel("ERROR")

pixels, digits = load_digits(return_X_y=True)
rows = list(zip(pixels.tolist(), digits.tolist(), strict=True))
train = spark.createDataFrame([row for index, row in enumerate(rows) if index % 5], ["pixels", "digit"])
test = spark.createDataFrame(rows[::5], ["pixels", "digit"])

master = st.ParameterAveragingTrainingMaster(num_workers=2)
fitted = master.fit(st.MLPClassifier(hidden_layer_sizes=[128]), train, label="digit", validation=0.1, epochs=15)

fitted.transform(test).select("digit", "prediction").show(5)
print(f"Test accuracy: {fitted.evaluate(test)['accuracy']:.3f}")
