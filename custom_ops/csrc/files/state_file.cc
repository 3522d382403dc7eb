#include "files/state_file.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "core/api_errors.h"
#include "files/checksums.h"

namespace ssmrt::files {
namespace {

using Json = nlohmann::ordered_json;

#pragma pack(push, 1)
struct Preamble {
  char magic[8] = {'S', 'S', 'M', 'R', 'T', 'S', 'E', 'Q'};
  uint32_t version = 1;
  uint64_t header_bytes = 0;
  uint32_t checksum = 0;  // of all that follows
};
#pragma pack(pop)

constexpr std::pair<DType, const char*> kTypeNames[] = {
    {DType::kFloat32, "float32"}, {DType::kFloat16, "float16"}, {DType::kBFloat16, "bfloat16"}};

struct MalformedHeader {};

Preamble read_preamble(std::string_view bytes, const std::string& name) {
  const Preamble ours;
  Preamble found;
  if (bytes.size() < sizeof found || std::memcmp(bytes.data(), ours.magic, sizeof ours.magic)) {
    throw FileError(name + " is not a saved state");
  }
  std::memcpy(&found, bytes.data(), sizeof found);
  if (found.version > ours.version) {
    throw Unsupported(name + " has state format " + std::to_string(found.version) +
                      " and this ssmrt reads up to 1; upgrade ssmrt");
  }
  return found;
}

// Skips the chat, and bounds the work that the rest can ask for.
Json parse_header(std::string_view text) {
  constexpr int kMostKeys = 1 << 14;
  int keys = 0;
  bool is_in_chat = false;
  return Json::parse(text, [&](int depth, Json::parse_event_t event, Json& value) {
    if (event == Json::parse_event_t::key && depth == 1) is_in_chat = value == "chat";
    if (is_in_chat && depth > 0) return false;
    keys += event == Json::parse_event_t::key || event == Json::parse_event_t::object_start;
    if (keys > kMostKeys || depth > 4) throw MalformedHeader();
    return true;
  });
}

template <class Count>
std::vector<Count> read_counts(const Json& list) {
  if (!list.is_array()) throw MalformedHeader();
  std::vector<Count> counts;
  for (const Json& count : list) {
    if (!count.is_number_unsigned() || count.get<uint64_t>() > INT32_MAX) throw MalformedHeader();
    counts.push_back(count.get<Count>());
  }
  return counts;
}

// Removes the tensor's bytes from `rest`.
SavedTensor take_tensor(const std::string& name, const Json& layout, std::string_view& rest) {
  const auto type = std::find_if(std::begin(kTypeNames), std::end(kTypeNames),
                                 [&](const auto& known) { return layout.at(0) == known.second; });
  const auto sizes = read_counts<int64_t>(layout.at(1));
  if (type == std::end(kTypeNames) || sizes.size() > Shape::kMaxRank) throw MalformedHeader();
  double bytes = size_of(type->first);
  for (const int64_t size : sizes) bytes *= size;
  if (bytes > rest.size()) throw MalformedHeader();
  const std::string_view own = rest.substr(0, static_cast<size_t>(bytes));
  rest.remove_prefix(own.size());
  return {name, type->first, Shape(sizes.data(), sizes.size()), own};
}

std::string write_header(const SavedState& state) {
  Json tensors = Json::object();
  for (const SavedTensor& tensor : state.tensors) {
    for (const auto& [type, name] : kTypeNames) {
      if (type != tensor.type) continue;
      tensors[tensor.name] = {name, std::vector(tensor.shape.begin(), tensor.shape.end())};
    }
  }
  return Json{{"fingerprint", state.fingerprint}, {"token_ids", state.tokens}, {"tensors", tensors}}
      .dump();
}

}  // namespace

Contents read_state_file(const std::filesystem::path& path) {
  read_preamble(read(path, sizeof(Preamble)).view(), path.u8string());
  return read(path);
}

SavedState parse_state(std::string_view bytes, const std::string& name) {
  const Preamble preamble = read_preamble(bytes, name);
  std::string_view rest = bytes.substr(sizeof preamble);
  if (crc32(rest) != preamble.checksum) {
    throw FileError(name + " is truncated or damaged; save the state again");
  }
  try {
    if (preamble.version == 0 || preamble.header_bytes > rest.size()) throw MalformedHeader();
    SavedState state;
    state.header = rest.substr(0, preamble.header_bytes);
    rest.remove_prefix(state.header.size());
    const Json header = parse_header(state.header);
    header.at("fingerprint").get_to(state.fingerprint);
    state.tokens = read_counts<int32_t>(header.at("token_ids"));
    for (const auto& [key, layout] : header.at("tensors").get_ref<const Json::object_t&>()) {
      state.tensors.push_back(take_tensor(key, layout, rest));
    }
    if (rest.empty()) return state;
  } catch (const MalformedHeader&) {
  } catch (const Json::exception&) {
  }
  throw FileError(name + " has a malformed header; save the state again");
}

std::vector<std::string_view> serialize_state(SavedState& state, std::string& preamble) {
  if (state.header.empty()) state.header = write_header(state);
  std::vector<std::string_view> parts{"", state.header};
  for (const SavedTensor& tensor : state.tensors) parts.push_back(tensor.bytes);
  Preamble fields;
  fields.header_bytes = state.header.size();
  for (const std::string_view part : parts) fields.checksum = crc32(part, fields.checksum);
  parts[0] = preamble.assign(reinterpret_cast<const char*>(&fields), sizeof fields);
  return parts;
}

}  // namespace ssmrt::files
