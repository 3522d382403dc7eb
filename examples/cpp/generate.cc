// Greedy text from a model whose tokens are bytes, such as the export of examples/checkpoint.

#include <iostream>
#include <ssmrt/ssmrt.hpp>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: generate MODEL PROMPT TOKENS\n";
    return 2;
  }
  const ssmrt::Context context(ssmrt::Model(argv[1], "cpu"));
  ssmrt::Sequence sequence(context);
  for (const unsigned char byte : std::string(argv[2])) sequence.append({byte});

  SsmrtRequest request = sequence.request();
  request.sampling.temperature = 0;
  request.max_tokens = std::stoi(argv[3]);
  sequence.generate(request, [](const SsmrtSample& sample) {
    return (std::cout << static_cast<char>(sample.token) << std::flush).good();
  });
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
