#include "files/protobuf.h"

namespace ssmrt::files {
namespace {

enum WireType { kVarint = 0, kEightBytes = 1, kSized = 2, kFourBytes = 5 };

std::string_view take_bytes(std::string_view& rest, uint64_t count) {
  if (count > rest.size()) throw MalformedMessage();
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(count);
  return taken;
}

uint64_t take_varint(std::string_view& rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(take_bytes(rest, 1)[0]);
    value |= uint64_t{byte & 127u} << shift;
    if (byte < 128) return value;
  }
  throw MalformedMessage();
}

}  // namespace

Message::Message(std::string_view bytes) : bytes_(bytes) {}

template <class Visit>
void Message::scan(uint64_t field, const Visit& visit) const {
  for (std::string_view rest = bytes_; !rest.empty();) {
    const uint64_t tag = take_varint(rest), type = tag & 7;
    if (tag < 8) throw MalformedMessage();
    if (type == kEightBytes || type == kFourBytes) {
      take_bytes(rest, type == kEightBytes ? 8 : 4);
    } else if (type == kVarint || type == kSized) {
      const uint64_t number = take_varint(rest);
      const std::string_view bytes = take_bytes(rest, type == kSized ? number : 0);
      if (tag >> 3 == field) visit(number, bytes);
    } else {
      throw MalformedMessage();
    }
  }
}

std::vector<std::string_view> Message::each(uint64_t field) const {
  std::vector<std::string_view> values;
  scan(field, [&](uint64_t, std::string_view bytes) { values.push_back(bytes); });
  return values;
}

std::string_view Message::text(uint64_t field) const {
  std::string_view last;
  scan(field, [&](uint64_t, std::string_view bytes) { last = bytes; });
  return last;
}

uint64_t Message::number(uint64_t field) const {
  uint64_t last = 0;
  scan(field, [&](uint64_t number, std::string_view) { last = number; });
  return last;
}

std::map<std::string_view, std::string_view> Message::entries(uint64_t field) const {
  std::map<std::string_view, std::string_view> found;
  for (const std::string_view entry : each(field)) {
    found[Message(entry).text(1)] = Message(entry).text(2);
  }
  return found;
}

}  // namespace ssmrt::files
