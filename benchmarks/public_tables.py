"""The fourteen public tables, each as training and test rows with a column named "label"."""

from __future__ import annotations

import pandas as pd
from common import DATA

REGRESSIONS = {
    "housing": "median_house_value",
    "protein": "RMSD",
    "diamonds": "price",
    "bike_sharing": "cnt",
    "king_county": "price",
    "claims": "nclaims",
}
LABELS = {
    **REGRESSIONS,
    "adult": "income",
    "amazon_access": "ACTION",
    "letter": "lettr",
    "bank_marketing": "y",
    "shuttle": "Class",
    "hotel_bookings": "is_canceled",
    "give_me_some_credit": "SeriousDlqin2yrs",
    "diabetes_readmission": "readmitted",
}
_ADULT = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex capital-gain "
    "capital-loss hours-per-week native-country income"
)


def split(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Adult has its published split, and housing gives every fifth row. king_county loses the id of each house."""
    if name == "adult":
        options = {"names": _ADULT.split(), "comment": "|", "na_values": "?", "skipinitialspace": True}
        parts = [pd.read_csv(DATA / f"adult/adult.{part}", **options) for part in ("data", "test")]
        rows = pd.concat([part.assign(test=part is parts[1]) for part in parts], ignore_index=True)
        rows["income"] = rows["income"].str.rstrip(".")
    elif name == "housing":
        rows = pd.read_csv(DATA / "housing/housing.csv")
        rows["test"] = rows.index % 5 == 0
    else:
        rows = pd.read_parquet(DATA / f"tables/{name}.parquet")
    is_test = rows.pop("test")
    rows = rows.drop(columns="id", errors="ignore").rename(columns={LABELS[name]: "label"})
    return rows[~is_test], rows[is_test]
