// CreateEpFactories: the entry point of the plugin provider.
#include "capi/ssmrt.h"
#include "ort/host.h"
#include "ort/provider.h"
#include "ort/provider_devices.h"

namespace ssmrt::ort {
namespace {

// It offers no custom op domains, so the nodes of a graph that it leaves keep their bodies. It has
// no streams for onnxruntime to order either: a run and a copy are complete when they return.
class Factory : public OrtEpFactory {
 public:
  explicit Factory(bool host_only) : OrtEpFactory{}, devices_(host_only) {
    ort_version_supported = ORT_API_VERSION;
    describe_provider();
    serve_sessions();
    serve_memory();
  }

 private:
  using Base = OrtEpFactory*;
  static OfferedDevices& devices(Base self) { return static_cast<Factory*>(self)->devices_; }

  void describe_provider() {
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "ssmrt"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return kOurVendor; };
    GetVersion = [](const OrtEpFactory*) noexcept { return SSMRT_VERSION; };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    GetSupportedDevices = [](Base self, const OrtHardwareDevice* const*, size_t,
                             OrtEpDevice** offers, size_t room, size_t* count) noexcept {
      return to_status([&] {
        const std::deque<OfferedDevice>& all = devices(self).all;
        for (*count = 0; *count < std::min(room, all.size()); ++*count) {
          offers[*count] = all[*count].offer(self);
        }
      });
    };
  }

  void serve_sessions() {
    CreateEp = [](Base self, const OrtHardwareDevice* const* hardware,
                  const OrtKeyValuePairs* const*, size_t count, const OrtSessionOptions* session,
                  const OrtLogger* logger, OrtEp** provider) noexcept {
      return to_status([&] {
        for (OfferedDevice& offered : devices(self).all) {
          if (count != 1 || !offered.is(hardware[0])) continue;
          *provider = new ExecutionProvider(offered.device(), session, logger);
          return;
        }
        throw InvalidArgument(std::string(kProviderName) + " runs on one device: choose one");
      });
    };
    ReleaseEp = [](Base, OrtEp* provider) noexcept {
      delete static_cast<ExecutionProvider*>(provider);
    };
  }

  void serve_memory() {
    CreateAllocator = [](Base self, const OrtMemoryInfo* memory, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept -> OrtStatus* {
      *allocator = devices(self).holding(Ort::GetEpApi().MemoryInfo_GetMemoryDevice(memory));
      return nullptr;
    };
    ReleaseAllocator = [](Base, OrtAllocator*) noexcept {};
    CreateDataTransfer = [](Base self, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
      *transfer = &devices(self);
      return nullptr;
    };
  }

  OfferedDevices devices_;
};

// Never freed: tensors may outlive the registration, and at exit the CUDA runtime may be gone
// first.
template <bool kHostOnly>
Factory* factory() {
  static Factory* const kFactory = new Factory(kHostOnly);
  return kFactory;
}

}  // namespace
}  // namespace ssmrt::ort

// Under the name SsmrtExecutionProvider.host it offers only the host, and leaves CUDA unstarted.
extern "C" SSMRT_EXPORT OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base,
                                                     const OrtLogger*, OrtEpFactory** factories,
                                                     size_t room, size_t* count) {
  using namespace ssmrt::ort;
  if (OrtStatus* too_old = connect(*base)) return too_old;
  return to_status([&] {
    const bool host_only = name == kProviderName + std::string(".host");
    *count = std::min<size_t>(room, 1);
    if (*count) factories[0] = host_only ? factory<true>() : factory<false>();
  });
}

extern "C" SSMRT_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory*) { return nullptr; }
