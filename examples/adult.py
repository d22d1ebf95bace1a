"""Classify incomes from the raw Adult census table, with its strings and gaps.

Usage: python examples/adult.py FOLDER, where FOLDER holds adult.data and adult.test.
The data is Barry Becker's and Ronny Kohavi's, from the UCI Machine Learning Repository.
"""

import sys

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import sparktrain as st

COLUMNS = """
    age int, workclass string, fnlwgt int, education string, `education-num` int, `marital-status` string,
    occupation string, relationship string, race string, sex string, `capital-gain` int, `capital-loss` int,
    `hours-per-week` int, `native-country` string, income string
"""


def read_adult(spark: SparkSession, path: str) -> DataFrame:
    table = spark.read.csv(path, COLUMNS, comment="|", nullValue="?", ignoreLeadingWhiteSpace=True)
    return table.withColumn("income", F.regexp_replace("income", r"\.$", ""))  # The test file's labels end in a dot.


if __name__ == "__main__":
    spark = SparkSession.builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
    train, test = (read_adult(spark, f"{sys.argv[1]}/adult.{part}") for part in ("data", "test"))

    fitted = st.ParameterAveragingTrainingMaster(num_workers=2).fit(
        st.TabularClassifier(), train, label="income", epochs=6
    )

    for column in fitted.describe_columns():
        print(f"{column['column']:16}{column['nulls']:5} nulls  {column['treatment']}")
    fitted.transform(test).select("age", "occupation", "income", "prediction").show(5)
    scores = fitted.evaluate(test)
    print(f"Test accuracy: {scores['accuracy']:.4f}\nTest AUC: {scores['auc']:.4f}")
