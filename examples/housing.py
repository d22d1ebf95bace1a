"""Predict house values from the California housing table, and serve the saved model without Spark.

Usage: python examples/housing.py housing.csv
The data is R. Kelley Pace's and Ronald Barry's, in Aurélien Géron's version.
"""

import sys
import tempfile

import pandas as pd
from pyspark.sql import SparkSession

import sparktrain as st

spark = SparkSession.builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
table = pd.read_csv(sys.argv[1])  # A small file; pandas numbers its rows, so that every fifth can be held out.
train, test = spark.createDataFrame(table[table.index % 5 > 0]), table[::5]

fitted = st.ParameterAveragingTrainingMaster(num_workers=2).fit(st.MLPRegressor(), train, label="median_house_value")

with tempfile.TemporaryDirectory() as folder:
    fitted.save(folder)
    served = st.load(folder)
print(test.assign(prediction=served.predict(test).round())[["median_house_value", "prediction"]].head())
print(f"Test RMSE: {served.evaluate(test)['rmse']:.0f}")
