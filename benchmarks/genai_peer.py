"""onnxruntime-genai on the same weights, as a peer. Its own model builder converts them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
from tokenizers import Tokenizer, models


def build_for_genai(folder, precision):
    """The folder for genai, which computes only a prompt's last logits, as we do."""
    built = folder / f"genai-{precision}"
    if (built / "genai_config.json").exists():
        return built
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "checkpoint")
        shutil.copytree(
            folder / "checkpoint",
            source,
            copy_function=lambda a, b: Path(b).symlink_to(Path(a).resolve()),
        )
        Tokenizer(models.BPE()).save(str(source / "tokenizer.json"))  # the builder wants one
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        command += ["-i", source, "-o", built, "-c", scratch, "-p", precision, "--extra_options"]
        command += ["prune_lm_head=true", "exclude_embeds=false", "hf_token=false"]
        quiet = os.environ | {"TQDM_DISABLE": "1"}
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=quiet)
    return built


class GenaiPeer:
    def __init__(self, folder, threads):
        config = genai.Config(str(folder))
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model = genai.Model(config)

    def _generator(self):
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=1024, min_length=1024, do_sample=False)
        return genai.Generator(self._model, parameters)

    def logits(self, prompt):
        """The logits after one prompt."""
        generator = self._generator()
        generator.append_tokens(prompt.astype(np.int32))
        return generator.get_output("logits")[0, -1].copy()

    def generate(self, prompts, steps, _token_count):
        """Greedy tokens of one sequence, (1, steps + 1), and the seconds that the `steps` took."""
        generator = self._generator()
        generator.append_tokens(prompts[0].astype(np.int32))
        generator.generate_next_token()
        start = time.perf_counter()
        for _ in range(steps):
            generator.generate_next_token()
        return generator.get_sequence(0)[None, -steps - 1 :], time.perf_counter() - start
