// One sequence of tokens through a language model that onnxruntime runs node by node.
#include <numeric>

#include "core/api_errors.h"
#include "embed/stream.h"

namespace ssmrt::embed {
namespace {

template <class T>
Ort::Value view_of(T* values, std::vector<int64_t> shape) {
  const size_t count = Shape(shape.data(), shape.size()).elements();
  return Ort::Value::CreateTensor(host_memory(), values, count, shape.data(), shape.size());
}

class TokenStream final : public Stream {
 public:
  explicit TokenStream(const Module& module) : module_(module), pools_(zero_states(module, 1)) {}

  std::unique_ptr<Stream> fork() const override { return std::make_unique<TokenStream>(*this); }

  void feed(Feeds feeds, Outputs& outputs) override {
    const int32_t count = check_tokens(Ort::ConstValue(feeds.values[0]));
    int32_t offsets[] = {0, count}, slot = 0, past_length = length_, last_row = count - 1;
    std::vector<int32_t> pages(reserve_pages(length_ + count));
    std::iota(pages.begin(), pages.end(), 0);
    feeds.add("offsets", view_of(offsets, {2}));
    feeds.add("slots", view_of(&slot, {1}));
    feeds.add("past_lengths", view_of(&past_length, {1}));
    feeds.add("logit_rows", view_of(&last_row, {1}));
    if (const auto width = static_cast<int64_t>(pages.size())) {
      feeds.add("block_table", view_of(pages.data(), {1, width}));
    }
    std::vector<const char*> wanted{"logits"};
    std::vector<Ort::Value> places(1);
    for (size_t at = 0; at < pools_.size(); ++at) {  // one buffer for both, to update it in place
      feeds.add(module_.states[at].past.name.c_str(), pools_[at].view());
      wanted.push_back(module_.states[at].present.c_str());
      places.push_back(pools_[at].view());
    }
    reset();  // a run that fails may have advanced some layers and not others
    try {
      outputs.add("logits", without_padding(module_.run(feeds, wanted, std::move(places))[0]));
    } catch (const InvalidArgument& error) {
      throw std::runtime_error(error.what());
    }
    length_ = past_length + count;
  }

  void flush(Feeds* piece, Outputs& outputs) override {
    if (piece) feed(std::move(*piece), outputs);
    reset();
  }

  // The model starts a sequence of length 0 from zero state, whatever the pools hold.
  void reset() override { length_ = 0; }

 private:
  int32_t check_tokens(Ort::ConstValue ids) const {
    const auto info = ids.GetTensorTypeAndShapeInfo();
    const size_t count = info.GetElementCount(), room = INT32_MAX - length_;
    if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 || count < 1 || count > room ||
        ids.GetTensorMemoryInfo().GetDeviceType() != OrtMemoryInfoDeviceType_CPU) {
      throw InvalidArgument("give from 1 to " + std::to_string(room) +
                            " tokens, as int64 on the host");
    }
    const int64_t* const tokens = ids.GetTensorData<int64_t>();
    for (size_t at = 0; at < count; ++at) {
      if (tokens[at] >= 0 && tokens[at] < module_.token_count) continue;
      throw InvalidArgument("token " + std::to_string(tokens[at]) + " is not among the model's " +
                            std::to_string(module_.token_count));
    }
    return static_cast<int32_t>(count);
  }

  // Sizes the key and value pools, (pages, heads, page_size, head_dim), for `length` tokens.
  int64_t reserve_pages(int64_t length) {
    int64_t pages = 0;
    for (size_t at = 0; at < pools_.size(); ++at) {
      const std::string& name = module_.states[at].past.name;
      const std::string kind = name.substr(name.rfind('.') + 1);
      if (kind != "key" && kind != "value") continue;
      pages = (length - 1) / std::max<int64_t>(pools_[at].shape.at(2), 1) + 1;
      pools_[at].resize_rows(pages);
    }
    return pages;
  }

  Ort::Value without_padding(const Ort::Value& logits) const {
    const int64_t count = module_.token_count;
    const auto info = logits.GetTensorTypeAndShapeInfo();
    if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT ||
        info.GetElementCount() < static_cast<size_t>(count)) {
      throw FileError("the model's metadata does not fit its logits; export it again");
    }
    auto kept = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), &count, 1);
    std::copy_n(logits.GetTensorData<float>(), count, kept.GetTensorMutableData<float>());
    return kept;
  }

  const Module& module_;
  std::vector<HostTensor> pools_;
  int32_t length_ = 0;
};

}  // namespace

std::unique_ptr<Stream> make_token_stream(const Module& module) {
  return std::make_unique<TokenStream>(module);
}

}  // namespace ssmrt::embed
