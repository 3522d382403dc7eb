"""llama.cpp on the same Mamba or Mamba-2 weights, as a peer.

Needs `gguf` and a native build: CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
"""

import ctypes
import json
import time

import gguf
import llama_cpp as llama
import numpy as np

_MIXER_NAMES = {
    "in_proj.weight": "ssm_in.weight",
    "out_proj.weight": "ssm_out.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "conv1d.bias": "ssm_conv1d.bias",
    "x_proj.weight": "ssm_x.weight",
    "dt_proj.weight": "ssm_dt.weight",
    "dt_proj.bias": "ssm_dt.bias",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm.weight": "ssm_norm.weight",
}
_FILE_TYPES = {"int8": llama.LLAMA_FTYPE_MOSTLY_Q8_0, "int4": llama.LLAMA_FTYPE_MOSTLY_Q4_0}


def _stored(name, tensor, second_generation):
    if name == "A_log":
        tensor = -np.exp(tensor)
    if name == "conv1d.weight":
        return tensor[:, 0]
    if second_generation and name in ("A_log", "D"):
        return tensor[:, None]
    return tensor[None] if name == "norm.weight" else tensor


def write_gguf(checkpoint, path):
    """Converts a Mamba or a one-group Mamba-2 from `benchmarks.shapes`, in fp32."""
    import torch

    config = json.loads((checkpoint / "config.json").read_text())
    loaded = torch.load(checkpoint / "pytorch_model.bin", weights_only=True, mmap=True)
    weights = {name.removeprefix("backbone."): tensor.numpy() for name, tensor in loaded.items()}
    mixer = {name: weights.get(f"layers.0.mixer.{name}") for name in _MIXER_NAMES}
    second = config["ssm_cfg"]["layer"] == "Mamba2"
    inner, (channels, _, width) = mixer["out_proj.weight"].shape[1], mixer["conv1d.weight"].shape
    steps = len(mixer["D"]) if second else mixer["dt_proj.weight"].shape[1]
    settings = {
        "vocab_size": len(weights["embedding.weight"]),
        "context_length": 1 << 20,
        "embedding_length": config["d_model"],
        "block_count": config["n_layer"],
        "feed_forward_length": 0,
        "attention.head_count": steps if second else 0,
        "ssm.conv_kernel": width,
        "ssm.inner_size": inner,
        "ssm.state_size": (channels - inner) // 2 if second else mixer["A_log"].shape[1],
        "ssm.time_step_rank": steps,
    } | ({"ssm.group_count": 1} if second else {})

    architecture = "mamba2" if second else "mamba"
    file = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        file.add_uint32(f"{architecture}.{key}", value)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_tokenizer_model("none")
    file.add_tensor("token_embd.weight", weights["embedding.weight"])
    file.add_tensor("output_norm.weight", weights["norm_f.weight"])
    for layer in range(config["n_layer"]):
        file.add_tensor(f"blk.{layer}.attn_norm.weight", weights[f"layers.{layer}.norm.weight"])
        for ours, theirs in _MIXER_NAMES.items():
            if mixer[ours] is not None:
                tensor = _stored(ours, weights[f"layers.{layer}.mixer.{ours}"], second)
                file.add_tensor(f"blk.{layer}.{theirs}", np.ascontiguousarray(tensor))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def quantize_gguf(source, path, precision):
    """To q8_0 or q4_0, with llama.cpp's own choice of type for each tensor."""
    llama.llama_log_set(_discard_log, ctypes.c_void_p())
    options = llama.llama_model_quantize_default_params()
    options.ftype = _FILE_TYPES[precision]
    # The rows of Mamba's step projection do not fill whole blocks.
    overrides = (llama.llama_model_tensor_override * 2)((b"ssm_dt.weight", llama.GGML_TYPE_F32))
    options.tt_overrides = overrides
    if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantise {source}")


@llama.llama_log_callback
def _discard_log(level, text, _):
    pass


class LlamaPeer:
    def __init__(self, path, sequences, threads):
        llama.llama_log_set(_discard_log, ctypes.c_void_p())
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_seq_max, options.n_ctx = sequences, 1024 * sequences
        options.n_threads = options.n_threads_batch = threads
        self._context = llama.llama_init_from_model(model, options)
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def _step(self, tokens, start):
        """Feeds `tokens`: (sequences, length). Returns the logits after each row."""
        batch = self._batch
        batch.n_tokens = tokens.size
        for at, ((sequence, position), token) in enumerate(np.ndenumerate(tokens)):
            batch.token[at], batch.pos[at] = int(token), start + position
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            batch.logits[at] = position == tokens.shape[1] - 1
        assert llama.llama_decode(self._context, batch) == 0
        logits = llama.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(tokens), self._vocabulary))

    def logits(self, prompt):
        """The logits after one prompt."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        return self._step(prompt[None], 0)[0].copy()

    def generate(self, prompts, steps, token_count):
        """Greedy tokens, (sequences, steps + 1), and the seconds that the `steps` took."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        drawn = [self._step(prompts, 0)[:, :token_count].argmax(1)]
        start = time.perf_counter()
        for step in range(steps):
            logits = self._step(drawn[-1][:, None], prompts.shape[1] + step)
            drawn.append(logits[:, :token_count].argmax(1))
        return np.stack(drawn, axis=1), time.perf_counter() - start
