#include "embed/stream.h"

namespace ssmrt::embed {
namespace {

// The state that says where the signal ends, and its values, as in runtime/format/stream_end.py.
constexpr std::string_view kEndFlag = "past.stream.end";
enum End : int64_t { kNotYet, kAfterPiece, kBeforePiece };

class SignalStream final : public Stream {
 public:
  SignalStream(const Module& module, int64_t batch)
      : module_(module), batch_(batch), states_(zero_states(module, batch)), next_(states_) {
    for (const Port& port : module.outputs) wanted_.push_back(port.name.c_str());
    for (const Module::State& state : module.states) {
      wanted_.push_back(state.present.c_str());
      holds_back_ |= state.past.name == kEndFlag;
    }
  }

  std::unique_ptr<Stream> fork() const override { return std::make_unique<SignalStream>(*this); }

  void feed(Feeds piece, Outputs& outputs) override {
    std::vector<HostTensor> copies;
    for (size_t at = 0; holds_back_ && at < piece.values.size(); ++at) {
      const Ort::ConstValue value(piece.values[at]);
      if (value.GetTensorMemoryInfo().GetDeviceType() != OrtMemoryInfoDeviceType_CPU) break;
      copies.push_back(HostTensor::copy_of(value));
    }
    advance(piece, kNotYet, outputs);
    last_piece_.swap(copies);
    has_started_ = true;
  }

  void flush(Feeds* piece, Outputs& outputs) override {
    if (piece) {
      advance(*piece, kAfterPiece, outputs);
    } else if (!holds_back_ || !has_started_) {
      add_no_steps(outputs);
    } else {
      if (last_piece_.size() != module_.inputs.size()) {
        throw InvalidArgument("the inputs are not in host memory; give flush the last piece");
      }
      Feeds again;
      for (size_t at = 0; at < last_piece_.size(); ++at) {
        again.add(module_.inputs[at].name.c_str(), last_piece_[at].view());
      }
      advance(again, kBeforePiece, outputs);
    }
    reset();
  }

  void reset() override {
    for (HostTensor& state : states_) std::fill(state.bytes.begin(), state.bytes.end(), 0);
    last_piece_.clear();
    summaries_.clear();
    has_started_ = false;
  }

 private:
  void advance(Feeds& feeds, End end, Outputs& outputs) {
    // A graph may broadcast one row over several, which no caller means.
    if (const int64_t rows = module_.check_sizes(feeds); rows >= 0 && rows != batch_) {
      throw InvalidArgument("the stream has a batch of " + std::to_string(batch_) +
                            " and this piece has " + std::to_string(rows));
    }
    if (!holds_back_ && is_empty(feeds)) return add_no_steps(outputs);  // which it cannot run
    std::vector<Ort::Value> places(module_.outputs.size());
    for (size_t at = 0; at < states_.size(); ++at) {
      const std::string& name = module_.states[at].past.name;
      std::vector<char>& bytes = states_[at].bytes;
      if (name == kEndFlag) {
        std::fill_n(reinterpret_cast<int64_t*>(bytes.data()), bytes.size() / sizeof end, end);
      }
      feeds.add(name.c_str(), states_[at].view());
      places.push_back(next_[at].view());
    }
    places = module_.run(feeds, wanted_, std::move(places));
    std::map<size_t, HostTensor> summaries;
    for (size_t at = 0; at < module_.outputs.size(); ++at) {
      const Port& port = module_.outputs[at];
      if (!holds_back_ && time_axes(port).empty()) {
        summaries.emplace(at, HostTensor::copy_of(places[at].GetConst()));
      }
      outputs.add(port.name, std::move(places[at]));
    }
    summaries_.swap(summaries);
    states_.swap(next_);
  }

  // The free axes other than the batch. A first axis without a name counts as the batch.
  std::vector<size_t> time_axes(const Port& port) const {
    std::vector<size_t> axes;
    for (size_t axis = 0; axis < port.shape.size(); ++axis) {
      const std::string& name = port.size_names[axis];
      const bool is_batch = name.empty() ? axis == 0 : name == module_.states[0].past.size_names[0];
      if (port.shape[axis] < 0 && !is_batch) axes.push_back(axis);
    }
    return axes;
  }

  bool is_empty(const Feeds& piece) const {
    bool has_time = false;
    for (size_t at = 0; at < module_.inputs.size(); ++at) {
      const Ort::ConstValue value(piece.values[at]);
      if (time_axes(module_.inputs[at]).empty()) continue;
      if (!value.IsTensor() || value.GetTensorTypeAndShapeInfo().GetElementCount()) return false;
      has_time = true;
    }
    return has_time;
  }

  // Each output is empty along time. One without such an axis stays as it was, or has no rows yet.
  void add_no_steps(Outputs& outputs) const {
    for (size_t at = 0; at < module_.outputs.size(); ++at) {
      const Port& port = module_.outputs[at];
      if (const auto latest = summaries_.find(at); latest != summaries_.end()) {
        outputs.add(port.name, latest->second.to_value());
        continue;
      }
      std::vector<int64_t> shape = port.shape;
      std::vector<size_t> empty_axes = time_axes(port);
      if (shape.empty()) shape.push_back(0);
      if (empty_axes.empty()) empty_axes.push_back(0);
      for (const size_t axis : empty_axes) shape[axis] = 0;
      std::replace(shape.begin(), shape.end(), int64_t{-1}, batch_);
      outputs.add(port.name, HostTensor(port.type, shape).to_value());
    }
  }

  const Module& module_;
  const int64_t batch_;
  std::vector<HostTensor> states_, next_;
  std::vector<const char*> wanted_;
  std::vector<HostTensor> last_piece_;      // a flush reads those inputs that have no axis of time
  std::map<size_t, HostTensor> summaries_;  // the latest of each output that has no such axis
  bool holds_back_ = false, has_started_ = false;
};

}  // namespace

std::vector<HostTensor> zero_states(const Module& module, int64_t rows) {
  std::vector<HostTensor> states;
  for (const Module::State& state : module.states) {
    std::vector<int64_t> shape = state.past.shape;
    shape[0] = rows;
    if (std::count(shape.begin(), shape.end(), -1)) {
      throw Unsupported("the model does not fix the size of the state '" + state.past.name + "'");
    }
    states.emplace_back(state.past.type, shape);
  }
  return states;
}

std::unique_ptr<Stream> make_signal_stream(const Module& module, int64_t batch) {
  if (module.states.empty()) {
    throw InvalidArgument("the model carries no state; export it with stream=True");
  }
  if (const int64_t fixed = module.states[0].past.shape[0]; fixed >= 0 && fixed != batch) {
    throw InvalidArgument("the model was exported for a batch of " + std::to_string(fixed));
  }
  return std::make_unique<SignalStream>(module, batch);
}

}  // namespace ssmrt::embed
