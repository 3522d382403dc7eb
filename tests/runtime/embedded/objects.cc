// The C++ header without onnxruntime's: objects MODEL STREAM.onnx STATE.
// It prints lines of numbers, which test_package.py compares.
#include <iostream>
#include <numeric>
#include <ssmrt/ssmrt.hpp>

namespace {

template <class Values>
void print(const Values& values) {
  for (const auto value : values) std::cout << value << ' ';
  std::cout << '\n';
}

template <class Error, class Work>
void expect_throw(const Work& work) {
  try {
    work();
  } catch (const Error&) {
    return;
  }
  throw std::logic_error("nothing was thrown");
}

void run_sequences(const ssmrt::Context& context, const std::string& state) {
  ssmrt::Sequence sequence(context);
  print(sequence.feed({1, 2, 3}));
  expect_throw<std::invalid_argument>([&] { sequence.feed({1, int64_t{1} << 32}); });
  expect_throw<ssmrt::Failure>([&] { ssmrt::Sequence::load(context, state); });
  ssmrt::Sequence fork = sequence;
  expect_throw<ssmrt::Failure>([&] { fork = sequence; });  // as both slots are in use
  sequence.save(state);
  sequence.reset();
  expect_throw<ssmrt::Failure>([&] { sequence.feed(std::vector<int64_t>(200)); });  // of pages
  if (sequence.length() > 0) throw std::logic_error("a failed feed appended its tokens");
  ssmrt::Sequence(std::move(sequence)).reset();

  SsmrtRequest greedy = fork.request();
  greedy.sampling.temperature = 0;
  greedy.ignore_end_tokens = true;
  greedy.max_tokens = 6;
  print(ssmrt::Sequence::load(context, state).generate(greedy));
  expect_throw<int>([&] { fork.generate(greedy, [](const SsmrtSample&) -> bool { throw 1; }); });
  fork.generate(greedy, [&](const SsmrtSample&) { return fork.length() < 7; });
  print(fork.tokens());
}

void run_stream(const ssmrt::Module& module) {
  std::vector<float> signal(44), joined;
  std::iota(signal.begin(), signal.end(), 0);
  print(module.run({ssmrt::Tensor(signal, {1, 11, 4}).named("x")}).floats());
  ssmrt::Stream stream(module);
  for (auto at = signal.begin(); at != signal.end(); at += 4) {
    const std::vector<float> frame(at, at + 4);
    for (const float value : stream.feed({{frame, {1, 1, 4}}}).floats()) joined.push_back(value);
  }
  for (const float value : ssmrt::Stream(stream).flush().floats()) joined.push_back(value);
  print(joined);
}

}  // namespace

int main(int, char** argv) {
  run_sequences(ssmrt::Context(ssmrt::Model(argv[1]), {2, 3, 0, 1}), argv[3]);
  run_stream(ssmrt::Module(argv[2]));
}
