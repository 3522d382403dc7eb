#include "compiler/module/lowering/windows.h"

namespace ssmrt::module {

Padding padding_of(const Site& in, int64_t axis, int64_t axes, const Window& window) {
  const std::string mode = in.node.text("auto_pad", "NOTSET");
  if (mode == "VALID") return {};
  if (mode == "SAME_UPPER" || mode == "SAME_LOWER") {
    const int64_t last = (window.input - 1) / window.stride * window.stride;
    const int64_t total =
        std::max<int64_t>(last + (window.taps - 1) * window.dilation + 1 - window.input, 0);
    const int64_t before = (total + (mode == "SAME_LOWER")) / 2;
    return {before, total - before};
  }
  in.require(mode == "NOTSET" || mode.empty(), "it has an unknown auto_pad");
  const Ints pads = in.node.integers("pads");
  if (pads.empty()) return {};
  const auto is_valid = [](int64_t pad) { return pad >= 0 && pad <= kMostWindowSize; };
  in.require(static_cast<int64_t>(pads.size()) == 2 * axes &&
                 std::all_of(pads.begin(), pads.end(), is_valid),
             "it needs two pads for each axis, which are not negative");
  return {pads[axis], pads[axes + axis]};
}

Window slide(Window window, Padding padding, bool rounds_up) {
  const int64_t padded = padding.before + window.input + padding.after;
  const int64_t reach = (window.taps - 1) * window.dilation + 1;
  const int64_t room = padded - reach + (rounds_up ? window.stride - 1 : 0);
  if (room < 0) {
    throw InvalidArgument("its window spans " + std::to_string(reach) +
                          " elements, but the padded input has " + std::to_string(padded));
  }
  window.pad = padding.before;
  window.output = room / window.stride + 1;
  if (rounds_up && (window.output - 1) * window.stride >= padding.before + window.input) {
    --window.output;
  }
  return window;
}

}  // namespace ssmrt::module
