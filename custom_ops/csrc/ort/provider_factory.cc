// CreateEpFactories: the entry point of the plugin provider.
#include "ort/provider_factory.h"

#include <map>
#include <mutex>

#include "capi/internal.h"
#include "ort/host.h"
#include "ort/provider.h"
#include "ort/provider_devices.h"

namespace ssmrt::ort {
namespace {

// The devices that a factory has, and whether onnxruntime may give them to any session.
enum class Scope { kAll, kHost, kUnlisted };

// It offers no custom op domains, so the nodes of a graph that it leaves keep their bodies. It has
// no streams for onnxruntime to order either: a run and a copy are complete when they return.
class Factory : public OrtEpFactory {
 public:
  explicit Factory(Scope scope) : OrtEpFactory{}, scope_(scope), devices_(scope == Scope::kHost) {
    ort_version_supported = ORT_API_VERSION;
    describe_provider();
    serve_sessions();
    serve_memory();
  }

  // The device of that name, for a session that asks for it. Tensors can then be made on it.
  Ort::ConstEpDevice open(Ort::Env& environment, const std::string& name) {
    const std::lock_guard lock(mutex_);
    if (const auto found = opened_.find(name); found != opened_.end()) return found->second;
    for (OfferedDevice& device : devices_.all) {
      Ort::EpDevice offer(device.offer(this));
      if (name != offer.EpMetadata().GetValue("device")) continue;
      if (!device.device().is_in_host_memory()) {
        environment.CreateSharedAllocator(offer, OrtDeviceMemoryType_DEFAULT, OrtDeviceAllocator,
                                          nullptr);
      }
      return opened_[name] = Ort::ConstEpDevice(offer.release());
    }
    throw InvalidArgument(std::string(kProviderName) + " has no device " + name);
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
        const size_t listed =
            static_cast<Factory*>(self)->scope_ == Scope::kUnlisted ? 0 : all.size();
        for (*count = 0; *count < std::min(room, listed); ++*count) {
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

  Scope scope_;
  OfferedDevices devices_;
  std::mutex mutex_;
  std::map<std::string, Ort::ConstEpDevice> opened_;
};

// Never freed: tensors may outlive the registration, and at exit the CUDA runtime may be gone
// first.
template <Scope kScope>
Factory* factory() {
  static Factory* const kFactory = new Factory(kScope);
  return kFactory;
}

Factory* factory_registered_as(const std::string& name) {
  if (name == kProviderName + std::string(".host")) return factory<Scope::kHost>();
  if (name == kProviderName + std::string(".unlisted")) return factory<Scope::kUnlisted>();
  return factory<Scope::kAll>();
}

}  // namespace

void add_requested_provider(OrtSessionOptions* options) {
  Ort::UnownedSessionOptions session(options);
  const std::string name = session.GetConfigEntryOrDefault("ssmrt.provider.device", "");
  if (name.empty()) return;
  Ort::Env environment;  // another reference to the one that the process has
  Factory* const owner = name == "host" ? factory<Scope::kHost>() : factory<Scope::kUnlisted>();
  session.AppendExecutionProvider_V2(environment, {owner->open(environment, name)},
                                     Ort::KeyValuePairs());
}

}  // namespace ssmrt::ort

// Under the name SsmrtExecutionProvider.host it offers only the host, and leaves CUDA unstarted.
// Under SsmrtExecutionProvider.unlisted it offers no device, only copies to and from their memory.
extern "C" SSMRT_EXPORT OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base,
                                                     const OrtLogger*, OrtEpFactory** factories,
                                                     size_t room, size_t* count) {
  using namespace ssmrt::ort;
  if (OrtStatus* too_old = connect(*base)) return too_old;
  return to_status([&] {
    *count = std::min<size_t>(room, 1);
    if (*count) factories[0] = factory_registered_as(name);
  });
}

extern "C" SSMRT_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory*) { return nullptr; }
