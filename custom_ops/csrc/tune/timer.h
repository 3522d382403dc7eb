// What the tuner needs from a device.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace ssmrt::tune {

class Timer {
 public:
  // Everything about the device that timings depend on.
  virtual std::string name() const = 0;
  // Memory with every bit set, which is NaN in each floating-point type.
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;
  // Copies to the host, after the kernels that were started.
  virtual void read(void* to, const void* from, int64_t bytes) = 0;
  // The seconds that the device takes for the kernels which `action` starts.
  virtual double time(const std::function<void()>& action) = 0;

 protected:
  ~Timer() = default;
};

}  // namespace ssmrt::tune
