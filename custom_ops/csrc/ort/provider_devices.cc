#include "ort/provider_devices.h"

#include "core/os.h"
#include "executor/caching_allocator.h"
#include "ort/provider.h"
#include "ort/provider_copies.h"
#if SSMRT_CUDA
#include "cuda/runtime/context.h"
#endif

namespace ssmrt::ort {

OfferedDevice::OfferedDevice(std::string name, uint32_t vendor, int ordinal,
                             std::unique_ptr<graph::Device> device)
    : OrtAllocator{},
      name_(std::move(name)),
      device_(std::move(device)),
      memory_(kProviderName, OrtMemoryInfoDeviceType_GPU, vendor, ordinal,
              OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator) {
  // onnxruntime's own list of hardware often lacks the GPUs of a container.
  const bool is_gpu = vendor == kNvidia;
  Ort::ThrowOnError(Ort::GetEpApi().CreateHardwareDevice(
      is_gpu ? OrtHardwareDeviceType_GPU : OrtHardwareDeviceType_CPU, vendor, ordinal,
      is_gpu ? "NVIDIA" : "ssmrt", nullptr, &hardware_));

  version = ORT_API_VERSION;
  Alloc = Reserve = [](OrtAllocator* self, size_t bytes) noexcept -> void* {
    try {
      return static_cast<OfferedDevice*>(self)->device_->allocate(
          std::min<size_t>(bytes, INT64_MAX / 2));
    } catch (const std::exception&) {
      return nullptr;  // the only failure that the interface has
    }
  };
  Free = [](OrtAllocator* self, void* memory) {
    if (memory) static_cast<OfferedDevice*>(self)->device_->free(memory);
  };
  Info = [](const OrtAllocator* self) -> const OrtMemoryInfo* {
    return static_cast<const OfferedDevice*>(self)->memory_;
  };
}

OfferedDevice::~OfferedDevice() { Ort::GetEpApi().ReleaseHardwareDevice(hardware_); }

OrtEpDevice* OfferedDevice::offer(OrtEpFactory* factory) const {
  Ort::KeyValuePairs metadata;
  metadata.Add("device", name_.c_str());
  OrtEpDevice* offered = nullptr;
  Ort::ThrowOnError(
      Ort::GetEpApi().CreateEpDevice(factory, hardware_, metadata, nullptr, &offered));
  if (!device_->is_in_host_memory()) {
    Ort::ThrowOnError(Ort::GetEpApi().EpDevice_AddAllocatorInfo(offered, memory_));
  }
  return offered;
}

bool OfferedDevice::holds(const OrtMemoryDevice* memory) const {
  const OrtEpApi& api = Ort::GetEpApi();
  return !device_->is_in_host_memory() &&
         api.MemoryDevice_AreEqual(memory, api.MemoryInfo_GetMemoryDevice(memory_));
}

OfferedDevices::OfferedDevices(bool host_only) : OrtDataTransferImpl{} {
  const auto cached = [](auto device) {
    return std::make_unique<graph::CachingAllocator>(std::move(device));
  };
#if SSMRT_CUDA
  // onnxruntime has room for eight devices of one provider.
  for (int gpu = 0; !host_only && gpu < std::min(cuda::device_count(), 8); ++gpu) {
    all.emplace_back("cuda:" + std::to_string(gpu), kNvidia, gpu,
                     cached(graph::make_cuda_device(gpu)));
  }
#endif
  all.emplace_back("host", kOurVendor, 0, graph::make_host_device());
  // Only for tests of the GPU's paths on a machine without one.
  if (!host_only && !os::environment_variable("SSMRT_MOCK_GPU").empty()) {
    all.emplace_back("mock", kOurVendor, 0, cached(graph::make_mock_gpu()));
  }

  ort_version_supported = ORT_API_VERSION;
  Release = [](OrtDataTransferImpl*) noexcept {};  // the factory owns it
  CanCopy = [](const OrtDataTransferImpl* self, const OrtMemoryDevice* from,
               const OrtMemoryDevice* to) noexcept {
    auto* devices = static_cast<OfferedDevices*>(const_cast<OrtDataTransferImpl*>(self));
    return devices->between(from, to) != nullptr;
  };
  CopyTensors = [](OrtDataTransferImpl* self, const OrtValue** from, OrtValue** to, OrtSyncStream**,
                   size_t count) noexcept {
    return to_status([&] {
      for (size_t i = 0; i < count; ++i) static_cast<OfferedDevices*>(self)->copy(from[i], to[i]);
    });
  };
}

OfferedDevice* OfferedDevices::holding(const OrtMemoryDevice* memory) {
  for (OfferedDevice& device : all) {
    if (device.holds(memory)) return &device;
  }
  return nullptr;
}

OfferedDevice* OfferedDevices::between(const OrtMemoryDevice* from, const OrtMemoryDevice* to) {
  const auto is_host = [](const OrtMemoryDevice* memory) {
    return Ort::GetEpApi().MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_CPU;
  };
  if (is_host(from)) return holding(to);
  return is_host(to) || holding(to) == holding(from) ? holding(from) : nullptr;
}

void OfferedDevices::copy(const OrtValue* from, OrtValue* to) {
  const OrtEpApi& api = Ort::GetEpApi();
  OfferedDevice* const owner =
      between(api.Value_GetMemoryDevice(from), api.Value_GetMemoryDevice(to));
  copy_tensor(owner->device(), from, to);
}

}  // namespace ssmrt::ort
