"""A classifier as one ONNX model, from a record's recorded columns to the probabilities of its classes.

Each module restates one stage of `predict` in ONNX's operators, and the tests hold the two together:
`records` the reading of cells, with `codes` and `terms` for lists and text, and `classifiers` the rest.
"""

from collections.abc import Mapping

from onnx import ModelProto, helper

from wardmesh.models.classifier import Classifier
from wardmesh.models.export import classifiers, records
from wardmesh.models.export.graph import Graph
from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Schema

OUTPUT = "probabilities"


def to_onnx(
    classifier: Classifier,
    schema: Schema,
    absent: frozenset[str] = frozenset(),
    *,
    notice: str = "",
    properties: Mapping[str, str] | None = None,
) -> ModelProto:
    """Its inputs have the schema's names, units and codes. Those of `absent` columns are not read."""
    if OUTPUT in schema.recorded:
        raise InputError(
            f"a column is named {OUTPUT!r}, as ONNX's output is; such a model cannot be exported"
        )
    graph = Graph(taken=schema.recorded)
    values = records.read(graph, schema, absent)
    model = graph.model(schema.name, {OUTPUT: classifiers.predict(classifier, values)}, len(schema.classes))
    model.doc_string = notice
    helper.set_model_props(model, dict(properties or {}))
    return model
