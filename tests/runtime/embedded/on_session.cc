// The C++ header on an Ort::Session: on_session tokens|frames MODEL kernels|portable < numbers
//
// Feeds the first half of the numbers, is refused a bad piece, and copies the state. Then prints a
// line of outputs each for: the original on the second half, the copy on it, and, after a reset,
// the original on the whole. A frame is four numbers.

#include <iostream>
#include <iterator>
#include <ssmrt/ssmrt.hpp>

namespace {

std::vector<float> feed(ssmrt::Sequence& sequence, const std::vector<float>& numbers) {
  return sequence.feed(std::vector<int64_t>(numbers.begin(), numbers.end()));
}

Ort::Value as_frames(std::vector<float>& numbers) {
  const int64_t size = numbers.size(), width = size < 4 ? size : 4;
  const int64_t shape[] = {1, size / width, width};
  const auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(host, numbers.data(), size, shape, 3);
}

std::vector<float> only_output(const std::vector<Ort::Value>& outputs) {
  const float* first = outputs.at(0).GetTensorData<float>();
  return {first, first + outputs.back().GetTensorTypeAndShapeInfo().GetElementCount()};
}

std::vector<float> feed(ssmrt::Stream& stream, std::vector<float> numbers) {
  return only_output(stream.feed(as_frames(numbers)));
}

void print(const std::vector<float>& values) {
  for (const float value : values) std::cout << value << ' ';
  std::cout << '\n';
}

template <typename Refusal, typename Owner>
void run(Owner original, const std::vector<float>& whole) {
  const auto middle = whole.begin() + whole.size() / 2;
  feed(original, {whole.begin(), middle});
  try {
    print(feed(original, {-1.0f}));
  } catch (const Refusal& error) {
    std::cerr << "refused: " << error.what() << '\n';
  }
  Owner copy = original;
  print(feed(original, {middle, whole.end()}));
  print(feed(copy, {middle, whole.end()}));
  original.reset();
  print(feed(original, whole));
}

}  // namespace

int main(int, char** argv) {
  Ort::Env env;
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  if (std::string(argv[3]) == "kernels") ssmrt::register_kernels(options);
  Ort::Session session(env, argv[2], options);
  const std::vector<float> whole(std::istream_iterator<float>(std::cin), {});
  if (std::string(argv[1]) == "tokens") {
    run<std::invalid_argument>(ssmrt::Sequence(session), whole);
  } else {
    run<Ort::Exception>(ssmrt::Stream(session), whole);
  }
}
