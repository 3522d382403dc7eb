"""llama.cpp on the same weights, as a peer.

Needs a native build: CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
"""

import ctypes
import time

import llama_cpp as llama
import numpy as np

_FILE_TYPES = {"int8": llama.LLAMA_FTYPE_MOSTLY_Q8_0, "int4": llama.LLAMA_FTYPE_MOSTLY_Q4_0}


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
