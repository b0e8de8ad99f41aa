"""A node's model for notebooks, as a fitted scikit-learn classifier that takes a DataFrame."""

from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray
from pandas import DataFrame
from sklearn.base import BaseEstimator, ClassifierMixin

from wardmesh.models.classifier import Classifier
from wardmesh.node.folder import Setup
from wardmesh.node.scoring.explanation import explain
from wardmesh.node.serving import Served
from wardmesh.streams.errors import InputError
from wardmesh.streams.records import Values
from wardmesh.streams.validation import check_frame

Which = Literal["mesh", "alone"]


class NodeModel(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Columns are found by name, and read by the same rules as a file's."""

    def __init__(self, served: Served, which: Which = "mesh") -> None:
        self.served = served
        self.which = which

    @property
    def classes_(self) -> NDArray[Any]:
        """Integers where the classes all are, as pandas would read the label."""
        classes = self.served.version.schema.classes
        whole = all(name.isascii() and name.isdigit() and name == str(int(name)) for name in classes)
        return np.array(list(map(int, classes)) if whole else classes)

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        return np.array(list(self.served.version.schema.recorded), object)

    @property
    def version_(self) -> int:
        return self.served.version.number

    @property
    def threshold_(self) -> float | None:
        return self.served.threshold

    def predict_proba(self, X: DataFrame) -> NDArray[np.float32]:
        """A row for each of `X`, and a column for each of `classes_`."""
        return self._classifier.predict(self._values(X))

    def predict(self, X: DataFrame) -> NDArray[Any]:
        """The decision at the hospital's threshold."""
        return self.classes_[self.served.decide(self.predict_proba(X))]

    def explain(self, X: DataFrame) -> DataFrame:
        """How much each value raised the risk over the one that is typical at this hospital."""
        effects = explain(self._classifier, self._values(X), self.served.typical)[2]
        return DataFrame(effects, X.index, self.feature_names_in_)

    def fit(self, X: DataFrame, y: object) -> NoReturn:
        raise TypeError("a node's model learns only in its node; wrap it in sklearn.frozen.FrozenEstimator")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __repr__(self, N_CHAR_MAX: int = 0) -> str:
        return f"NodeModel({self.served.version.schema.name!r}, {self.which}, version {self.version_})"

    @property
    def _classifier(self) -> Classifier:
        model = self.served.version.model
        return model.mesh if self.which == "mesh" else model.alone

    def _values(self, frame: DataFrame) -> Values:
        if not isinstance(frame, DataFrame):
            raise TypeError("columns are found by name, so give a pandas DataFrame")
        schema = self.served.version.schema
        return check_frame(frame, schema, absent=self.served.absent, purpose="predict").records.values


def load_model(folder: Path | str, which: Which = "mesh", version: int | None = None) -> NodeModel:
    """The model that the node in `folder` serves now, or another version. The daemon need not run."""
    if which not in ("mesh", "alone"):
        raise InputError(f"there is no model {which!r}; choose 'mesh' or 'alone'")
    setup = Setup.load(folder)
    with setup.folder.open() as database:
        return NodeModel(Served.load(database, setup.config.intake.absent, version), which)
