"""Steps that change values: imputation, winsorising, scaling and one-hot encoding."""

from typing import Literal

import numpy as np
from pydantic import Field

from wardmesh.models.preprocessing.variables import Variable, Variables
from wardmesh.streams.documents import Document
from wardmesh.streams.records import OTHER, Records, Values
from wardmesh.streams.schema import Category, Column, Flag, Number, Schema

_ROWS_AT_ONCE = 2048


class Step(Document):
    """A step's fitted parameters are a small table with a column for each column, and NaN where unknown.

    So they are stored as a plain array, and carried to a later schema just as records are.
    """

    def describe(self, schema: Schema) -> Schema:
        """The columns that come out. They depend on no record, so they are the same at every member."""
        return schema

    def fit(self, schema: Schema, records: Records) -> Values:
        return records.values[:0]

    def apply(self, schema: Schema, fitted: Values, values: Values) -> Values:
        raise NotImplementedError


class Impute(Step):
    """A missing number becomes its neighbours' mean, and anything else their commonest value."""

    step: Literal["impute"] = "impute"
    neighbours: int = Field(5, ge=1, le=100)
    donors: int = Field(500, ge=1, le=5000)
    """How many training records are kept to look for neighbours among."""

    def fit(self, schema: Schema, records: Records) -> Values:
        return records.values[np.random.default_rng(0).permutation(len(records))[: self.donors]]

    def apply(self, schema: Schema, fitted: Values, values: Values) -> Values:
        from sklearn.impute import KNNImputer
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import MinMaxScaler

        variables = Variables.seen(schema, fitted)
        gaps = np.flatnonzero(np.isnan(values[:, np.unique(variables.columns)]).any(axis=1))
        if not len(gaps):
            return values
        imputer = make_pipeline(MinMaxScaler(), KNNImputer(n_neighbors=self.neighbours))
        imputer.fit(variables.matrix(fitted))
        result = values.copy()
        for rows in np.array_split(gaps, -(-len(gaps) // _ROWS_AT_ONCE)):
            means = imputer[0].inverse_transform(imputer.transform(variables.matrix(values[rows])))
            result[rows] = np.where(np.isnan(values[rows]), _imputed(schema, variables, means), values[rows])
        return result


def _imputed(schema: Schema, variables: Variables, means: Values) -> Values:
    imputed = np.full((len(means), len(schema.columns)), np.nan, np.float32)
    for place, column in enumerate(schema.columns.values()):
        its = variables.columns == place
        if its.any() and isinstance(column, Category):
            shares = np.column_stack([means[:, its], 1 - means[:, its].sum(axis=1)])
            imputed[:, place] = np.append(variables.codes[its], OTHER)[shares.argmax(axis=1)]
        elif its.any():
            mean = means[:, its.argmax()]
            imputed[:, place] = mean.round() if isinstance(column, Flag) else mean
    return imputed


class Winsorise(Step):
    """Clips a number to Tukey's fences: Q1 - reach * IQR and Q3 + reach * IQR."""

    step: Literal["winsorise"] = "winsorise"
    reach: float = Field(3.0, ge=0)

    def fit(self, schema: Schema, records: Records) -> Values:
        fences = np.full((2, len(schema.columns)), np.nan, np.float32)
        for place in _observed_numbers(schema, records.values):
            low, high = np.nanpercentile(records.values[:, place], [25, 75])
            # Where most patients have one value, such as a count of zero, the others are no outliers.
            if low < high:
                fences[:, place] = low - self.reach * (high - low), high + self.reach * (high - low)
        return fences

    def apply(self, schema: Schema, fitted: Values, values: Values) -> Values:
        low, high = fitted
        return np.where(values < low, low, np.where(values > high, high, values))


class Scale(Step):
    """Scales numbers by this member's own extremes or moments, in place of the schema's bins."""

    step: Literal["scale"] = "scale"
    method: Literal["min-max", "z-score"] = "min-max"

    def describe(self, schema: Schema) -> Schema:
        # A network reads a ramp for each bin, so a single bin hands it the number itself.
        scaled = Number(range=(0, 1), bins=(0,))
        if self.method == "z-score":
            scaled = Number(range=(-4, 4), bins=(-2, -1, 0, 1, 2))
        columns = {name: scaled if isinstance(c, Number) else c for name, c in schema.columns.items()}
        return schema.model_copy(update={"columns": columns})

    def fit(self, schema: Schema, records: Records) -> Values:
        from sklearn.preprocessing import MinMaxScaler, StandardScaler

        fitted = np.full((2, len(schema.columns)), np.nan, np.float32)
        if places := _observed_numbers(schema, records.values):
            if self.method == "min-max":
                scaler = MinMaxScaler().fit(records.values[:, places])
                fitted[:, places] = scaler.data_min_, 1 / scaler.scale_
            else:
                scaler = StandardScaler().fit(records.values[:, places])
                fitted[:, places] = scaler.mean_, scaler.scale_
        return fitted

    def apply(self, schema: Schema, fitted: Values, values: Values) -> Values:
        shift, spread = fitted
        # A number that this member has never seen has no scale, and so counts as missing.
        numbers = np.array([isinstance(column, Number) for column in schema.columns.values()])
        return np.where(numbers, (values - shift) / spread, values)


class OneHot(Step):
    """A flag for each value of a category, so that later steps judge the values one by one."""

    step: Literal["one-hot"] = "one-hot"

    def describe(self, schema: Schema) -> Schema:
        variables = self.variables(schema)
        columns: dict[str, Column] = {
            name: schema.columns[column] if value is None else Flag()
            for name, (column, value) in zip(variables.names, variables.keys, strict=True)
        }
        return schema.model_copy(update={"columns": columns})

    def apply(self, schema: Schema, fitted: Values, values: Values) -> Values:
        return self.variables(schema).matrix(values)

    def variables(self, schema: Schema) -> Variables:
        keys: list[Variable] = [
            (name, value)
            for name, column in schema.columns.items()
            for value in (column.values if isinstance(column, Category) else [None])
        ]
        return Variables(schema, keys)


def _observed_numbers(schema: Schema, values: Values) -> list[int]:
    seen = np.count_nonzero(~np.isnan(values), axis=0)
    return [n for n, column in enumerate(schema.columns.values()) if isinstance(column, Number) and seen[n]]
