"""examples/browser on WebAssembly in headless Chromium: the memory and the speed of an export.

python -m benchmarks.browser EXPORT [--folding]

With --folding, onnxruntime-web also opens the file as it is, without the page's repacking.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from ssmrt.runtime import Generator
from tests.chromium import chromium, serving_example

PROMPT, STEPS = 48, 12

MEASURE = """async ([isRepacked, prompt, steps]) => {
  let heap;
  WebAssembly.Memory = new Proxy(WebAssembly.Memory, {
    construct: (Memory, options) => heap = new Memory(...options),
  });
  const { Sequence, openModel } = await import("./model.js");
  const asItIs = async () => {
    const ort = await import("./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs");
    const externalData = [{ path: "model.onnx.data", data: "model/model.onnx.data" }];
    const options = { externalData, enableMemPattern: false, logSeverityLevel: 3 };
    const session = await ort.InferenceSession.create("model/model.onnx", options);
    return { ort, session, chunk: 256 };
  };
  const timed = async (work) => {
    const start = performance.now();
    return [await work(), performance.now() - start];
  };
  const folder = new URL("model/", location).href;
  const [model, opening] = await timed(() => isRepacked ? openModel(folder, "wasm") : asItIs());
  const sequence = new Sequence(model);
  for (const size of [16, 1, 1, 1]) await sequence.feed(prompt.slice(0, size)); // to warm up
  sequence.reset();
  const [logits, prefill] = await timed(async () => {
    let logits;
    for (let at = 0; at < prompt.length; at += model.chunk) {
      logits = await sequence.feed(prompt.slice(at, at + model.chunk));
    }
    return [...logits];
  });
  const decode = [];
  for (const token of prompt.slice(0, steps)) {
    decode.push((await timed(() => sequence.feed([token])))[1]);
  }
  return { logits, opening, prefill, decode, heap: heap.buffer.byteLength };
}"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--folding", action="store_true")
    options = parser.parse_args()
    with Generator(options.export, "cpu", 1) as generator:
        prompt = generator.tokenizer.encode(Path(__file__).read_text())[:PROMPT]
        expected = generator.logits(prompt)[-1]
    with tempfile.TemporaryDirectory() as root, serving_example(Path(root)) as url:
        Path(root, "model").symlink_to(options.export.resolve())
        for is_repacked in (True, False)[: 1 + options.folding]:
            with chromium() as browser:
                page = browser.new_page()
                page.goto(f"{url}package.json")
                found = page.evaluate(MEASURE, [is_repacked, prompt, STEPS])
            error = np.linalg.norm(found["logits"][: len(expected)] - expected)
            assert error < 0.15 * np.linalg.norm(expected), "the logits differ from our kernels'"
            print(
                f"{'the page' if is_repacked else 'the file as it is'}: opens in "
                f"{found['opening'] / 1e3:.1f} s, heap {found['heap'] / 1e6:.0f} MB, prefill "
                f"{found['prefill'] / PROMPT:.1f} and decode {np.median(found['decode']):.0f} "
                "ms a token"
            )


if __name__ == "__main__":
    main()
