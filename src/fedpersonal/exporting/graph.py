"""model.onnx: the preprocessing, the model and its answer as one graph."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, nn

from fedpersonal.core.inputs import blank_row, call, input_dtype, unpack
from fedpersonal.errors import describe
from fedpersonal.exporting.forms import NotExportableError, exportable
from fedpersonal.exporting.inputs import Input, Pixels, Preprocessing
from fedpersonal.exporting.pretrained import Photos, Prompts
from fedpersonal.exporting.saved import Saved
from fedpersonal.exporting.tables import TableInputs
from fedpersonal.fitting.predictions import interval
from fedpersonal.models.blend import BlendedModel
from fedpersonal.schema import Task

OPSET, ML_OPSET, ML = 18, 2, "ai.onnx.ml"
ROWS, LENGTH = "rows", "length"
TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "int64": "INT64", "string": "STRING"}
# The exporter would take a size of 0 or 1 for a fixed one.
EXAMPLE_ROWS, EXAMPLE_LENGTH = 3, 5


class Whole(nn.Module):
    """Its `outputs` are the probabilities, or the quantity in the label's unit and any interval."""

    def __init__(self, saved: Saved) -> None:
        super().__init__()
        model, target, self._width = saved.model, saved.target, saved.width
        self.model, self._dtype = exportable(model), input_dtype(model)
        self.inputs = _preprocessing(saved)
        self.outputs = ["prediction" if saved.schema.task is Task.REGRESSION else "probabilities"]
        if target and (isinstance(model, BlendedModel) or not math.isnan(saved.width)):
            self.outputs += ["lower", "upper"]
        scaling = [target.center, target.scale] if target else [0, 1]
        self.scaling = nn.Buffer(torch.tensor(scaling, dtype=torch.float64))

    def forward(self, given: list[Tensor]) -> tuple[Tensor, ...]:
        inputs = self.inputs(*given)
        outputs = call(self.model, unpack(inputs, (), self._dtype))
        if self.outputs == ["probabilities"]:
            return (self.inputs.answers(outputs, *given).softmax(-1),)
        ends = interval(self.model, inputs, outputs, self._width) if self.outputs[1:] else ()
        center, scale = self.scaling
        return tuple((own.double() * scale + center).squeeze(1) for own in (outputs, *ends))


def _preprocessing(saved: Saved) -> Preprocessing:
    schema, book = saved.schema, saved.book
    if saved.kind == "images" and schema.encoder:
        return Photos(schema.encoder, book.grey_levels if book else None)
    if saved.kind == "text":
        return Prompts(schema)
    if book is None:
        dtype = str(blank_row(schema).dtype).removeprefix("torch.")
        return Preprocessing([[Input("inputs", "array", dtype, schema.input_shape)]])
    if book.kind == "tokens":
        tokens = Input("tokens", "tokens", "int64", book.input_shape, {"unit": book.tokens})
        return Preprocessing([[tokens]])
    return Pixels(book) if book.kind == "images" else TableInputs(book)


def write_graph(whole: Whole, path: Path) -> None:
    groups = whole.inputs.groups
    examples = [_example(group) for group in groups]
    sizes = (enumerate([None, *group[0].shape]) for group in groups)
    shapes = [{at: torch.export.Dim.DYNAMIC for at, size in own if not size} for own in sizes]
    try:
        with _quietly():
            program = torch.onnx.export(
                whole.eval(),
                (examples,),
                dynamo=True,
                dynamic_shapes=(shapes,),
                opset_version=OPSET,
                output_names=whole.outputs,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error).partition(". ")[0]
        raise NotExportableError(f"PyTorch cannot write it as ONNX ({cause})") from error
    assert program
    _name_inputs(program.model.graph, groups)
    for node in ir.traversal.RecursiveGraphIterator(program.model.graph):
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


def _example(group: Sequence[Input]) -> Tensor:
    first = group[0]
    dtype = torch.int64 if first.type == "string" else getattr(torch, first.type)
    width, *others = (size or EXAMPLE_LENGTH for size in first.shape)
    return torch.ones(EXAMPLE_ROWS, len(group) * width, *others, dtype=dtype)


def _name_inputs(graph: ir.Graph, groups: Sequence[Sequence[Input]]) -> None:
    """Gives the graph an input for each column, in place of one for each group."""
    joined, nodes = list(graph.inputs), []
    graph.inputs.clear()
    for number, (earlier, group) in enumerate(zip(joined, groups, strict=True)):
        values = []
        for own in group:
            dtype = ir.TensorType(ir.DataType[TYPES[own.type]])
            shape = ir.Shape([ROWS, *(size or LENGTH for size in own.shape)])
            value = ir.Value(name=own.name, type=dtype, shape=shape)
            graph.inputs.append(value)
            if own.type == "string":
                nodes.append(_places(value, own.details["categories"]))
                graph.opset_imports[ML], value = ML_OPSET, nodes[-1].outputs[0]
                value.name = f"place of {own.name}"
            values.append(value)
        nodes.append(ir.node("Concat", values, {"axis": 1}))
        nodes[-1].outputs[0].name = f"group {number}"
        ir.convenience.replace_all_uses_with(earlier, nodes[-1].outputs[0])
    graph.insert_before(graph.node(0), nodes)
    for output in graph.outputs:
        output.shape = ir.Shape([ROWS, *(output.shape or ())[1:]])


def _places(texts: ir.Value, categories: list[str]) -> ir.Node:
    table: dict[str, Any] = {
        "keys_strings": categories,
        "values_int64s": list(range(len(categories))),
    }
    return ir.node("LabelEncoder", [texts], {**table, "default_int64": -1}, domain=ML)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter talks of its own workings, and prints the graph of one that it gives up on."""
    earlier = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)
