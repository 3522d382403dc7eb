#include "embed/sessions.h"

#include <functional>

#include "capi/internal.h"
#include "core/api_errors.h"
#include "core/host.h"
#include "core/os.h"
#include "embed/onnxruntime_library.h"
#include "executor/module/executor.h"
#include "files/model_files.h"
#include "ort/host.h"
#include "ort/provider_factory.h"

namespace ssmrt::embed {
namespace {

// The process's own, if it has one. It is never freed, as the provider's devices stay bound to it.
Ort::Env& environment() {
  static Ort::Env* const kEnvironment = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "ssmrt");
  return *kEnvironment;
}

// The number in "cuda" or "cuda:N", once one of our kernels has run on that GPU; -1 for "cpu".
int require_device(const std::string& device) {
  if (device == "cpu") return -1;
  const std::string number =
      device == "cuda" ? "0" : device.substr(device.rfind("cuda:", 0) ? 0 : 5);
  if (number == device || number.empty() || number.size() > 4 ||
      number.find_first_not_of("0123456789") != std::string::npos) {
    throw InvalidArgument("there is no device '" + device + "'; use cpu, cuda or cuda:N");
  }
  if (ssmrt_probe_gpu(std::stoi(number))) throw Unsupported(ssmrt_last_error());
  return std::stoi(number);
}

Ort::SessionOptions options_for(const files::ModelFiles& files, int threads) {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(threads);
  options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);
  options.AddConfigEntry("ssmrt.threads", std::to_string(threads).c_str());
  if (files.side_files.empty()) return options;
  std::vector<std::basic_string<ORTCHAR_T>> names;
  std::vector<char*> buffers;
  std::vector<size_t> sizes;
  for (const auto& [name, contents] : files.side_files) {
    names.push_back(std::filesystem::u8path(name).native());
    buffers.push_back(contents.data.get());
    sizes.push_back(contents.size);
  }
  options.AddExternalInitializersFromFilesInMemory(names, buffers, sizes);
  // That serves only the main graph. Weights in a subgraph are read from the folder.
  options.AddConfigEntry("session.model_external_initializers_file_folder_path",
                         files.folder.u8string().c_str());
  return options;
}

// Registering our ops also adds our provider, if the options ask for it. So that is the first, and
// `add_providers` may add others.
Ort::Session create_session(
    const files::ModelFiles& files, Ort::SessionOptions& options,
    const std::function<void()>& add_providers = [] {}) {
  Ort::Env& shared = environment();
  try {
    Ort::ThrowOnError(RegisterCustomOps(options, &require_onnxruntime()));
    add_providers();
    return Ort::Session(shared, files.graph.data.get(), files.graph.size, options);
  } catch (const Ort::Exception& error) {
    const std::string message =
        "onnxruntime cannot load " + files.path.u8string() + ": " + error.what();
    const OrtErrorCode code = error.GetOrtErrorCode();
    if (code == ORT_INVALID_GRAPH || code == ORT_INVALID_PROTOBUF) throw FileError(message);
    if (code == ORT_NOT_IMPLEMENTED) throw Unsupported(message);
    throw std::runtime_error(message);
  }
}

// Only a run, even a refused one, shows the provider where onnxruntime has the weights.
void reveal_weights(Ort::Session& session) {
  const Ort::AllocatorWithDefaultOptions allocator;
  const std::vector<std::string> names = session.GetInputNames();
  Ort::IoBinding binding(session);
  for (size_t at = 0; at < names.size(); ++at) {
    const Port port = Port::of(names[at], session.GetInputTypeInfo(at));
    std::vector<int64_t> shape = port.shape;
    std::replace(shape.begin(), shape.end(), int64_t{-1}, int64_t{0});
    binding.BindInput(port.name.c_str(),
                      Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), port.type));
  }
  binding.BindOutput("logits", host_memory());
  const Ort::Status refused(Ort::GetApi().RunWithBinding(session, nullptr, binding));
}

// Beside our provider it works on CUDA's default stream, which our regions and copies wait for.
void add_cuda_provider(Ort::SessionOptions& options, int gpu, bool is_beside_ours) {
  try {
    Ort::CUDAProviderOptions cuda;
    cuda.Update({{"device_id", std::to_string(gpu)}, {"use_tf32", "0"}});
    if (is_beside_ours) cuda.UpdateWithValue("user_compute_stream", reinterpret_cast<void*>(1));
    options.AppendExecutionProvider_CUDA_V2(*cuda);
  } catch (const Ort::Exception& error) {
    throw Unsupported(std::string("a module on a GPU needs onnxruntime's CUDA provider: ") +
                      error.what());
  }
}

std::string place_of(int gpu) { return gpu < 0 ? "host" : "cuda:" + std::to_string(gpu); }

// Our provider takes every node, or shares them with onnxruntime's, or takes none.
enum class Compiled { kWhole, kInRegions, kNot };

Ort::Session create_module_session(const files::ModelFiles& files, int gpu, int threads,
                                   Compiled compiled, const generation::Model& report) {
  Ort::SessionOptions options = options_for(files, threads);
  // Long enough to bridge the gaps between nodes, and not the default's tens of milliseconds.
  options.AddConfigEntry("session.intra_op.spin_duration_us", "100");
  // A plan would be kept for every set of input shapes, and texts come in ever new ones.
  options.DisableMemPattern();
  if (gpu < 0 && files.uses_our_ops) options.AddConfigEntry("session.set_denormal_as_zero", "1");
  if (compiled != Compiled::kNot) {
    options.AddConfigEntry("ssmrt.provider.device", place_of(gpu).c_str());
    options.AddConfigEntry("ep.ssmrtexecutionprovider.front_end", "module");
    options.AddConfigEntry("ep.ssmrtexecutionprovider.model", report.id().c_str());
  }
  if (compiled == Compiled::kWhole) {
    options.SetGraphOptimizationLevel(ORT_DISABLE_ALL);
    options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
    options.AddConfigEntry("ep.ssmrtexecutionprovider.whole", "1");
  }
  const std::vector<std::string> available = Ort::GetAvailableProviders();
  const bool is_beside_cuda =
      gpu >= 0 && compiled == Compiled::kInRegions &&
      std::count(available.begin(), available.end(), "CUDAExecutionProvider");
  // A region ends by waiting for the GPU, which takes as long as launching a few nodes does.
  if (is_beside_cuda) options.AddConfigEntry("ep.ssmrtexecutionprovider.least_nodes", "6");
  return create_session(files, options, [&] {
    if (is_beside_cuda || (gpu >= 0 && compiled == Compiled::kNot)) {
      add_cuda_provider(options, gpu, is_beside_cuda);
    }
  });
}

// The last way to open it says what is wrong with a file that none can open.
Ort::Session create_module_session(const files::ModelFiles& files, int gpu, int threads) {
  const auto report = generation::Model::create();
  if (!files.metadata.count(files::kLanguageKey)) {
    for (const Compiled compiled : {Compiled::kWhole, Compiled::kInRegions}) {
      try {
        Ort::Session session = create_module_session(files, gpu, threads, compiled, *report);
        const auto regions = report->regions();
        if (regions && !regions->report().regions.empty()) return session;
      } catch (const std::runtime_error&) {
        continue;
      }
    }
  }
  return create_module_session(files, gpu, threads, Compiled::kNot, *report);
}

}  // namespace

std::shared_ptr<generation::Model> open_language_model(const std::filesystem::path& path,
                                                       const std::string& device) {
  require_onnxruntime();
  // Only tests set the variable.
  const bool is_mock = device == "mock" && !os::environment_variable("SSMRT_MOCK_GPU").empty();
  const int gpu = is_mock ? 0 : require_device(device);
  files::ModelFiles files(path);
  if (!files.metadata.count(files::kLanguageKey)) {
    throw Unsupported(files.path.u8string() + " is not a language model; open it as a module");
  }
  files.read_weights();

  const auto model = generation::Model::create();
  Ort::SessionOptions options = options_for(files, 1);  // contexts have their own threads
  const std::string place = is_mock ? "mock" : place_of(gpu);
  options.SetGraphOptimizationLevel(ORT_DISABLE_ALL);
  options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
  options.AddConfigEntry("ssmrt.provider.device", place.c_str());
  options.AddConfigEntry("ep.ssmrtexecutionprovider.model", model->id().c_str());
  struct Opened {
    decltype(files.side_files) borrowed;  // must outlive the session
    Ort::Session session{nullptr};
  };
  const auto opened = std::make_shared<Opened>();
  if (ort::is_at_least(31)) {
    options.AddConfigEntry("session.use_external_initializer_file_buffers_directly", "1");
    if (gpu < 0) opened->borrowed = files.side_files;
  }
  try {
    opened->session = create_session(files, options);
  } catch (const std::runtime_error&) {
    model->throw_if_refused();
    throw;
  }
  model->own(opened);
  model->signature();  // throws for any other kind of graph
  if (gpu < 0) reveal_weights(opened->session);
  return model;
}

std::shared_ptr<Module> open_module(const std::filesystem::path& path, const std::string& device,
                                    int threads) {
  threads = resolve_threads(threads);
  require_onnxruntime();
  const int gpu = require_device(device);
  files::ModelFiles files(path);
  files.read_weights();
  environment();                          // which the CUDA provider logs to
  const FlushedDenormals restored(true);  // onnxruntime leaves the mode set on this thread
  const auto session = std::make_shared<Ort::Session>(create_module_session(files, gpu, threads));
  return std::make_shared<Module>(*session, session, gpu < 0 && files.uses_our_ops);
}

}  // namespace ssmrt::embed
