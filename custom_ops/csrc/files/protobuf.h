// Reading protobuf's wire format, without a schema.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace ssmrt::files {

struct MalformedMessage : std::exception {};

// It points into the bytes that it was given. Of a repeated scalar field, the last value counts.
class Message {
 public:
  explicit Message(std::string_view bytes);

  // The values of a field that holds bytes, text or a message.
  std::vector<std::string_view> each(uint64_t field) const;
  std::string_view text(uint64_t field) const;
  uint64_t number(uint64_t field) const;
  // A repeated field of messages that each have a key and a value.
  std::map<std::string_view, std::string_view> entries(uint64_t field) const;

 private:
  template <class Visit>
  void scan(uint64_t field, const Visit& visit) const;

  std::string_view bytes_;
};

}  // namespace ssmrt::files
