// Runs a model with one fp32 input and output on ssmrt's kernels, with no Python in the process.
// Usage: load_library LIBRARY MODEL BATCH LENGTH WIDTH < input > output

#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  if (argc != 6) return 2;
  Ort::Env env;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(argv[1]);
  Ort::Session session(env, argv[2], options);

  const int64_t shape[] = {std::stoll(argv[3]), std::stoll(argv[4]), std::stoll(argv[5])};
  std::vector<float> values(shape[0] * shape[1] * shape[2]);
  if (std::fread(values.data(), sizeof(float), values.size(), stdin) != values.size()) return 2;
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto x = Ort::Value::CreateTensor(memory, values.data(), values.size(), shape, 3);

  const char *input = "x", *output = "y";
  const auto y = session.Run(Ort::RunOptions(), &input, &x, 1, &output, 1);
  const size_t count = y[0].GetTensorTypeAndShapeInfo().GetElementCount();
  return std::fwrite(y[0].GetTensorData<float>(), sizeof(float), count, stdout) == count ? 0 : 1;
}
