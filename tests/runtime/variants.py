"""Copies of an export with other metadata, and small hand-made ONNX files."""

import dataclasses
import shutil

import onnx
import onnx.parser

from ssmrt.runtime.format.metadata import MODEL_FILE, write_metadata
from ssmrt.runtime.format.model_file import read_model_file


def with_metadata(source, target, **changes):
    """Copies the exported folder `source` to `target`, changing fields of its metadata."""
    shutil.copytree(source, target)
    language = dataclasses.replace(read_model_file(source).language, **changes)
    model = onnx.load(target / MODEL_FILE, load_external_data=False)
    entries = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, entries | write_metadata(language))
    (target / MODEL_FILE).write_bytes(model.SerializeToString())
    return target


def save_graph(path, graph, metadata=None, opsets='"": 21'):
    """Saves a graph given in ONNX's text form."""
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {graph}")
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path
