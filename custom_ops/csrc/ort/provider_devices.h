// The provider's devices, as onnxruntime sees them: hardware, an allocator and copies.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "executor/device.h"
#include "ort/api.h"

namespace ssmrt::ort {

// The mock's memory is declared as a GPU's, of a vendor of our own, so that onnxruntime treats it
// exactly as it treats a real one's.
inline constexpr uint32_t kOurVendor = 0x5353, kNvidia = 0x10de;

class OfferedDevice : public OrtAllocator {
 public:
  OfferedDevice(std::string name, uint32_t vendor, int ordinal,
                std::unique_ptr<graph::Device> device);
  OfferedDevice(const OfferedDevice&) = delete;
  OfferedDevice& operator=(const OfferedDevice&) = delete;
  ~OfferedDevice();

  OrtEpDevice* offer(OrtEpFactory* factory) const;
  bool is(const OrtHardwareDevice* hardware) const { return hardware == hardware_; }
  bool holds(const OrtMemoryDevice* memory) const;
  graph::Device& device() { return *device_; }

 private:
  std::string name_;
  std::unique_ptr<graph::Device> device_;
  Ort::MemoryInfo memory_;
  OrtHardwareDevice* hardware_ = nullptr;
};

// Every GPU and the host. Copies to and from host memory are complete on return.
class OfferedDevices : public OrtDataTransferImpl {
 public:
  explicit OfferedDevices(bool host_only);

  // Null if the memory is not one of theirs.
  OfferedDevice* holding(const OrtMemoryDevice* memory);

  std::deque<OfferedDevice> all;

 private:
  OfferedDevice* between(const OrtMemoryDevice* from, const OrtMemoryDevice* to);
  void copy(const OrtValue* from, OrtValue* to);
};

}  // namespace ssmrt::ort
