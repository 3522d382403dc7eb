#include "files/model_files.h"

#include <algorithm>
#include <charconv>

#include "core/api_errors.h"
#include "core/call.h"
#include "files/protobuf.h"

namespace ssmrt::files {
namespace {

namespace fs = std::filesystem;

// Field numbers from onnx.proto.
enum : uint64_t {
  kModelGraph = 7,
  kModelOpsets = 8,
  kModelMetadata = 14,
  kOpsetDomain = 1,
  kOpsetVersion = 2,
  kGraphNodes = 1,
  kGraphWeights = 5,
  kNodeAttributes = 5,
  kAttributeTensor = 5,
  kAttributeGraph = 6,
  kTensorName = 8,
  kTensorRawData = 9,
  kTensorExternalData = 13,
  kTensorIsExternal = 14,
  kTensorMetadata = 16,
};
constexpr uintmax_t kLargestMessage = INT32_MAX;
constexpr int kMaxDepth = 32;
constexpr const char* kChecksumsKey = "ssmrt.checksums";

fs::path find_model(const fs::path& path) {
  std::error_code unreadable;
  const auto is_file = [&](const fs::path& file) { return fs::is_regular_file(file, unreadable); };
  if (is_file(path)) return path;
  const std::string shown = path.u8string(), fix = "; give an ONNX file or an exported folder";
  if (!fs::is_directory(path, unreadable)) throw FileError("'" + shown + "' does not exist" + fix);
  if (is_file(path / "model.onnx")) return path / "model.onnx";
  if (!is_file(path / "config.json")) throw FileError(shown + " holds no model.onnx" + fix);
  throw FileError(shown + " is a checkpoint; run 'ssmrt export " + shown + " -o OUT' and use OUT");
}

template <class Number>
Number parse_number(std::string_view text, int base) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  if (error != std::errc() || end != text.data() + text.size()) throw MalformedMessage();
  return number;
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

}  // namespace

ModelFiles::ModelFiles(const fs::path& given) : path(find_model(given)) {
  try {
    if (fs::file_size(path) > kLargestMessage) throw MalformedMessage();
    graph = read(path);
    const Message model(graph.view());
    if (model.text(kModelGraph).empty()) throw MalformedMessage();
    for (const auto& [key, value] : model.entries(kModelMetadata)) metadata.emplace(key, value);
    check_versions(metadata);
    for (const std::string_view opset : model.each(kModelOpsets)) {
      if (Message(opset).text(kOpsetDomain) != "ai.ssmrt") continue;
      uses_our_ops = true;
      if (Message(opset).number(kOpsetVersion) == 1) continue;
      throw Unsupported(path.u8string() + " uses later ai.ssmrt ops than these; upgrade ssmrt");
    }
    add_weights(model.text(kModelGraph), 0);
  } catch (const MalformedMessage&) {
    throw FileError(path.u8string() +
                    " is not an ONNX file, or is truncated; give what 'ssmrt export' wrote");
  }
}

void ModelFiles::add_weights(std::string_view graph_message, int depth) {
  if (depth > kMaxDepth) throw MalformedMessage();
  const Message whole(graph_message);
  for (const std::string_view tensor : whole.each(kGraphWeights)) add_weight(tensor);
  for (const std::string_view node : whole.each(kGraphNodes)) {
    for (const std::string_view attribute : Message(node).each(kNodeAttributes)) {
      add_weight(Message(attribute).text(kAttributeTensor));
      for (const auto inner : Message(attribute).each(kAttributeGraph))
        add_weights(inner, depth + 1);
    }
  }
}

void ModelFiles::add_weight(std::string_view tensor_message) {
  const Message tensor(tensor_message);
  Weight weight;
  weight.name = tensor.text(kTensorName);
  if (metadata.count(kChecksumsKey)) {
    weight.checksum = tensor.entries(kTensorMetadata)["ssmrt.crc32"];
  }
  if (tensor.number(kTensorIsExternal)) {
    auto place = tensor.entries(kTensorExternalData);
    weight.side_file = place["location"];
    if (weight.side_file.empty()) throw MalformedMessage();
    if (place.count("offset")) weight.offset = parse_number<uint64_t>(place["offset"], 10);
    if (place.count("length")) weight.length = parse_number<uint64_t>(place["length"], 10);
  } else {
    weight.bytes = tensor.text(kTensorRawData);
    if (weight.bytes.empty()) return;
  }
  weights_.push_back(weight);
}

// With current.onnx -> v3/model.onnx, a side file lies beside the model itself. In the hub's cache,
// where files are named by their hashes, it lies beside the link.
//
// A model from a stranger must not read the user's other files as its weights. So a link may lead
// out of those two folders only if checksums will verify what is read.
fs::path ModelFiles::find_side_file(const std::string& name) const {
  const fs::path relative = fs::u8path(name);
  if (relative.has_root_path() || std::count(relative.begin(), relative.end(), "..")) {
    throw FileError(path.u8string() + " names weights outside its folder; export it again");
  }
  const fs::path homes[] = {fs::canonical(path).parent_path(),
                            fs::canonical(fs::absolute(path).parent_path())};
  const bool is_verified = std::all_of(weights_.begin(), weights_.end(), [&](const Weight& each) {
    return each.side_file != name || !each.checksum.empty();
  });
  for (const fs::path& home : homes) {
    std::error_code missing;
    const fs::path real = fs::canonical(home / relative, missing);
    if (missing) continue;
    if (is_verified || is_inside(real, homes[0]) || is_inside(real, homes[1])) {
      return home / relative;
    }
    throw FileError((home / relative).u8string() + " links to " + real.u8string() +
                    ", outside the model's folder; copy it beside the model");
  }
  throw FileError((homes[1] / relative).u8string() +
                  " is missing; it holds the weights, so keep it with the model");
}

void ModelFiles::read_weights() {
  for (Weight& weight : weights_) {
    if (weight.side_file.empty()) continue;
    if (!side_files.count(weight.side_file)) {
      const fs::path file = find_side_file(weight.side_file);
      const fs::file_time_type written = fs::last_write_time(file);
      side_files[weight.side_file] = read(file);
      if (fs::last_write_time(file) != written) {
        throw FileError(file.u8string() + " changed while the model was being opened; open it " +
                        "again when the copy or export has ended");
      }
      if (folder.empty()) folder = file.parent_path();
    }
    const std::string_view whole = side_files[weight.side_file].view();
    if (weight.offset > whole.size() ||
        (weight.length != UINT64_MAX && weight.length > whole.size() - weight.offset)) {
      throw FileError(weight.side_file + " is truncated; copy or export the model again");
    }
    weight.bytes = whole.substr(weight.offset, weight.length);
  }
  verify({weights_.begin(), weights_.end()}, path.u8string());
}

}  // namespace ssmrt::files
