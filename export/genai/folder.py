"""What `--format genai` adds to an exported folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ssmrt.export.checkpoint.tokenizer import ExportedTokenizer
from ssmrt.export.errors import ExportError
from ssmrt.export.genai.chat_template import TEMPLATE_FILE, genai_template
from ssmrt.export.genai.check import prove_model
from ssmrt.export.genai.config import (
    CONFIG_FILE,
    TOKENIZER_FOLDER,
    Vocabulary,
    genai_config,
    search_options,
    vocabulary_of,
)
from ssmrt.export.genai.graph import genai_graph
from ssmrt.export.genai.tokenizer import genai_tokenizer
from ssmrt.export.io.ownership import GENAI_GRAPH, record_genai_files
from ssmrt.models import LanguageModel, StateSpec
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.runtime import library_path
from ssmrt.runtime.format.metadata import MODEL_FILE, LanguageMetadata


@dataclass(frozen=True)
class GenaiFiles:
    """All but the graph, which can be made only from the finished model."""

    contents: Mapping[str, bytes]
    """By their paths in the folder."""
    specs: tuple[StateSpec, ...]
    vocabulary: Vocabulary
    context_limit: int | None
    notes: tuple[str, ...]

    @property
    def names(self) -> set[str]:
        """The entries that they add to the folder."""
        return {GENAI_GRAPH, *(Path(path).parts[0] for path in self.contents)}

    def add_to(self, folder: Path) -> str:
        """Writes them beside the exported model, and checks the folder. Returns the result."""
        for path, content in self.contents.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(content)
        graph = genai_graph(folder / MODEL_FILE, self.specs, self.vocabulary)
        graph.metadata_props.update(record_genai_files(self.contents))
        (folder / GENAI_GRAPH).write_bytes(ir.to_proto(graph).SerializeToString())
        error = prove_model(folder, self.specs, self.vocabulary, self.context_limit)
        return f"in onnxruntime-genai, the logits are within {error:.1e} of ssmrt's own"


def prepare_genai(
    model: LanguageModel,
    metadata: LanguageMetadata,
    generation: Settings,
    tokenizer: ExportedTokenizer | None,
    *,
    allow_text_differences: bool,
) -> GenaiFiles:
    """Refuses what genai cannot do as the checkpoint asks, before the slow part of an export."""
    specs = tuple(model.state_specs())
    vocabulary = vocabulary_of(metadata, model.config.vocab_size)
    search = search_options(metadata, generation)
    library = Path(library_path())  # genai loads a library only from the model's own folder
    contents, start_token = {library.name: library.read_bytes()}, None
    notes: list[str] = []
    if tokenizer is not None:
        files, notes = _text_files(metadata, tokenizer, allow_text_differences)
        contents |= {f"{TOKENIZER_FOLDER}/{name}": content for name, content in files.items()}
        start_token = tokenizer.runtime.added_tokens.get(
            metadata.special_tokens.get("bos_token", "")
        )
    config = genai_config(metadata, specs, vocabulary, search, library.name, start_token)
    contents[CONFIG_FILE] = json.dumps(config, indent=2).encode() + b"\n"
    return GenaiFiles(contents, specs, vocabulary, metadata.context_limit, tuple(notes))


def _text_files(
    metadata: LanguageMetadata, exported: ExportedTokenizer, allow_differences: bool
) -> tuple[dict[str, bytes], list[str]]:
    """The tokenizer's files with the chat template, and notes."""
    notes = []

    def accept(problem: str | None) -> None:
        if problem and not allow_differences:
            raise ExportError(
                f"{problem}. Nothing was written; to accept that, pass --allow-text-differences"
            )
        notes.extend([problem] if problem else [])

    tokenizer = genai_tokenizer(exported)
    accept(tokenizer.problem)
    files = dict(tokenizer.files)
    if not tokenizer.problem:
        notes.append(f"onnxruntime-genai tokenizes all {tokenizer.checked} test strings rightly")
    if exported.runtime.encode(""):
        notes.append(
            "a plain prompt needs the tokenizer's special tokens, which onnxruntime-genai adds "
            "only with its option add_special_tokens"
        )
    if metadata.chat_template is not None:
        template = genai_template(metadata, files)
        accept(template.problem)
        notes += [template.note] if template.note else []
        files[TEMPLATE_FILE] = template.source.encode()
    return files, notes
