// Greedy text from a model whose tokens are bytes, such as the export of examples/checkpoint.

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <ssmrt/ssmrt.hpp>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: generate MODEL.onnx PROMPT TOKENS\n";
    return 2;
  }
  Ort::Env env;
  env.DisableTelemetryEvents();
  Ort::SessionOptions options;
  ssmrt::register_kernels(options);
  Ort::Session session(env, std::filesystem::path(argv[1]).c_str(), options);

  ssmrt::Sequence sequence(session);
  std::vector<int64_t> tokens;
  for (const unsigned char byte : std::string(argv[2])) tokens.push_back(byte);
  for (int left = std::stoi(argv[3]); left > 0; --left) {
    const std::vector<float> logits = sequence.feed(tokens);
    tokens = {std::max_element(logits.begin(), logits.end()) - logits.begin()};
    std::cout << static_cast<char>(tokens[0]) << std::flush;
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
