"""A hybrid language model's steps: state in place, replay, and plain onnxruntime programs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from packaging.version import Version

from ssmrt.runtime import Generator, Sampling, Session, library_path
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.native.handles import Model
from ssmrt.runtime.ort import provider
from ssmrt.runtime.ort.devices import DeviceName
from ssmrt.runtime.ort.loaded_model import LoadedModel
from tests.runtime.provider.graphs import Graph, assert_close
from tests.runtime.test_stored import STORED

HYBRID = STORED / "0.1" / "fp32"
SLOTS, PAGES, PAGE_SIZE = 4, 24, 64


def step(lengths, slots, past_lengths, seed=0):
    """Sequence `slot` owns six pages."""
    width = -(-max(np.add(lengths, past_lengths)) // PAGE_SIZE)
    indices = {
        "offsets": np.cumsum([0, *lengths]),
        "slots": slots,
        "past_lengths": past_lengths,
        "logit_rows": np.cumsum(lengths) - 1,
        "block_table": [range(6 * slot, 6 * slot + width) for slot in slots],
    }
    ids = np.random.default_rng(seed).integers(64, size=sum(lengths))
    return {"input_ids": ids} | {name: np.array(v, np.int32) for name, v in indices.items()}


class Bound:
    """A session whose pools are on its device, each bound as `past` and as `present`."""

    def __init__(self, device):
        model = self.model = LoadedModel(read_model_file(HYBRID), device, 1)
        vendor = {"ssmrt:mock": 0x5353, "ssmrt:cuda": 0x10DE}.get(device.partition(",")[0])
        location = ("gpu", 0, vendor) if vendor else ("cpu", 0)
        self.logits, self.pools = np.empty((SLOTS, 64), np.float32), {}
        self.session, self.binding = model.session, model.session.io_binding()
        for spec in model.layout.slot_states + model.layout.paged_states:
            zeros = np.zeros(
                [SLOTS if spec in model.layout.slot_states else PAGES, *spec.shape], "f"
            )
            pool = self.pools[spec] = ort.OrtValue.ortvalue_from_numpy(zeros, *location)
            self.binding.bind_ortvalue_input(spec.past, pool)
            self.binding.bind_ortvalue_output(spec.present, pool)

    def run(self, feeds):
        logits = self.logits[: len(feeds["logit_rows"])]
        for name, array in feeds.items():
            self.binding.bind_cpu_input(name, array)
        self.binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self.session.run_with_iobinding(self.binding)
        return logits

    def state(self):
        return np.concatenate([pool.numpy().ravel() for pool in self.pools.values()])


class FedBack:
    """A session on arrays, with `present` fed back as `past`."""

    def __init__(self, session):
        self.session = session
        self.pools = {
            value.name: np.zeros(
                [PAGES if value.shape[0] == "pages" else SLOTS, *value.shape[1:]], "f"
            )
            for value in session.get_inputs()
            if value.name.startswith("past.")
        }

    def run(self, feeds):
        names = [name.replace("past.", "present.") for name in self.pools]
        logits, *pools = self.session.run(["logits", *names], feeds | self.pools)
        self.pools = dict(zip(self.pools, pools, strict=True))
        return logits


def portable():
    return FedBack(LoadedModel(read_model_file(HYBRID), "portable", 1).session)


def conversation():
    """Prompts, then decoding in which the sequences change places and outgrow their pages."""
    yield step([250, 3, 1], [2, 0, 3], [0, 0, 0])
    past = {2: 250, 0: 3, 3: 1}
    for turn in range(14):
        slots = [[2, 0, 3], [3, 2, 0]][turn % 2]
        lengths = [5, 1, 1] if turn == 10 else [1, 1, 1]
        yield step(lengths, slots, [past[slot] for slot in slots], turn)
        past = {slot: past[slot] + length for slot, length in zip(slots, lengths, strict=True)}


@pytest.mark.parametrize("replay", [0, 1])
def test_replayed_steps_follow_new_tokens_slots_and_pages(replay, device):
    ours, theirs, replayed = Bound(f"{device},replay={replay}"), portable(), []
    for feeds in conversation():
        logits = ours.run(feeds)
        replayed.append(ours.model.compiled.replays - sum(replayed))
        assert_close([logits], [theirs.run(feeds)], 1e-4)
    assert not any(ours.pools[spec].numpy()[1].any() for spec in ours.model.layout.slot_states)
    assert not replayed[0] and not replayed[11]
    assert sum(replayed) >= 6 if replay else not any(replayed)


BAD_INDICES = {
    "input_ids holds 64": ("input_ids", [1, 64]),
    "logit_rows holds 2": ("logit_rows", [0, 2]),
    "slot 4 is outside": ("slots", [0, 4]),
    "slots must be distinct": ("slots", [1, 1]),
    "past_lengths must not be negative": ("past_lengths", [3, -1]),
    "page 24 is outside": ("block_table", [[0], [24]]),
    "needs 2 pages": ("past_lengths", [3, 64]),
    "offsets must run from 0": ("offsets", [0, 1, 3]),
}


@pytest.mark.parametrize("message", BAD_INDICES)
def test_bad_indices_change_no_state_even_in_a_recorded_step(message, device):
    ours, (name, values) = Bound(device), BAD_INDICES[message]
    for past in range(6):
        ours.run(feeds := step([1, 1], [0, 1], [past, past]))
    assert ours.model.compiled.replays
    before = ours.state()
    with pytest.raises((RuntimeError, InvalidArgument), match=message):
        ours.run(feeds | {name: np.array(values, feeds[name].dtype)})
    np.testing.assert_array_equal(ours.state(), before)
    assert np.isfinite(ours.run(feeds)).all()


def test_a_pool_smaller_than_the_others_is_checked_too(device, exported):
    session = LoadedModel(read_model_file(exported("mamba2")), device, 1).session
    ours, feeds = FedBack(session), step([1], [3], [0])
    del feeds["block_table"]
    for _ in range(4):
        ours.run(feeds)
    ours.pools["past.2.ssm"] = ours.pools["past.2.ssm"][:3]
    with pytest.raises((RuntimeError, InvalidArgument), match="slot 3 is outside the pool of 3"):
        ours.run(feeds)


def test_indices_are_checked_for_each_use_of_them(device, tmp_path):
    graph, outputs = Graph(), []
    offsets, numbers = (graph.input(name, np.int32, [name]) for name in ("offsets", "numbers"))
    for name, indices in (("a", ("", numbers)), ("b", (numbers,))):  # as lengths, then as slots
        inputs = outputs[-2] if outputs else graph.x, graph.weight(16, 4), ""
        pool = graph.input(name, np.float32, ["slots", 3, 16])
        outputs += graph.CausalConv1d(
            *inputs, pool, offsets, *indices, domain="ai.ssmrt", outputs=2
        )
    path = graph.save(tmp_path / "g.onnx", *outputs)
    model = LoadedModel(read_model_file(path), device, 1)
    session = model.session
    binding, state = session.io_binding(), np.zeros((1, 3, 16), np.float32)
    feeds = graph.feeds(1) | {"a": state, "b": state, "offsets": np.int32([0, 1])}
    for name, array in (feeds | {"numbers": np.int32([0])}).items():
        binding.bind_cpu_input(name, array)
    for name in outputs:
        binding.bind_output(name)
    for _ in range(6):
        session.run_with_iobinding(binding)
    assert model.compiled.replays
    binding.bind_cpu_input("numbers", np.int32([9]))
    with pytest.raises((RuntimeError, InvalidArgument), match="slot 9 is outside"):
        session.run_with_iobinding(binding)


def plain_session(path, device, **provider_options):
    """With onnxruntime's own optimisations, and without the custom ops."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if Version(ort.__version__) < Version("1.27"):  # which cannot load the bodies
        options.register_custom_ops_library(library_path())
    if not any(each.ep_name == provider.PROVIDER for each in ort.get_ep_devices()):
        ort.register_execution_provider_library("ssmrt", library_path())
    place = DeviceName.parse(device).place
    chosen = [each for each in ort.get_ep_devices() if each.ep_metadata.get("device") == place]
    options.add_provider_for_devices(chosen, provider_options)
    return ort.InferenceSession(path, options)


@pytest.mark.parametrize(("name", "tolerance"), [("fp32", 1e-4), ("int4", 5e-2)])
def test_any_onnxruntime_program_can_use_it_with_present_fed_back(name, tolerance, device):
    path = STORED / "0.1" / name / "model.onnx"
    handle = Model()
    ours = FedBack(plain_session(path, device, model=handle.id))
    assert handle.refusal() is None and "SSDScan" in handle.report().few_tokens.steps
    theirs = FedBack(LoadedModel(read_model_file(path), "portable", 1).session)
    for feeds in conversation():
        assert_close([ours.run(feeds)], [theirs.run(feeds)], tolerance)


def test_onnxruntime_runs_a_graph_that_is_not_taken_and_logs_why(device, tmp_path, capfd):
    graph = Graph()
    path = graph.save(tmp_path / "g.onnx", graph.Neg(graph.Relu(graph.x)))
    session, feeds = plain_session(path, device, front_end="language"), graph.feeds(2)
    assert_close(session.run(None, feeds), [-np.maximum(feeds["x"], 0)], 0)
    assert "leaves the graph, as the Neg node" in capfd.readouterr().err


def test_threads_share_a_session_beside_a_second_model(device, exported):
    steps = [step([length], [0], [0], length) for length in (1, 9, 1, 70, 2, 1, 1, 33) * 3]
    reference = portable()
    expected = [reference.session.run(["logits"], feeds | reference.pools)[0] for feeds in steps]
    greedy = Sampling(max_tokens=24, temperature=0)
    with Generator(exported("mamba2"), "cpu") as generator:
        text = generator.generate("def ", greedy).text
    with (
        Session(HYBRID, device) as session,
        Generator(exported("mamba2"), device) as other,
        ThreadPoolExecutor(4) as threads,
    ):
        reply = threads.submit(other.generate, "def ", greedy)
        found = threads.map(lambda feeds: session.run(feeds | reference.pools)["logits"], steps)
        assert_close(found, expected, 1e-4)
        assert reply.result().text == text


def test_a_mamba_layer_decodes_in_three_steps_or_four_on_the_host(device, exported):
    with Session(exported("mamba2"), device.replace("ssmrt", "SsmrtExecutionProvider")) as session:
        assert session.device.startswith("SsmrtExecutionProvider")
        compiled = session._backend.compiled
    layers, ends = 3, {"Pointwise": 2, "RMSNorm": 1}
    steps = {"Linear": 2 * layers + 1, "SSDScan": layers}
    steps |= {"CausalConv1d": layers} if device == "ssmrt:host" else {}
    assert compiled.few_tokens.steps == steps | ends
