#include "cuda/runtime/context.h"

#include <list>
#include <map>

namespace ssmrt::cuda {
namespace {

// More than one call uploads, so that a call never evicts its own indices.
constexpr size_t kKeptUploads = 8;

class Buffer {
 public:
  // Growing discards the contents. cudaFree first waits for the kernels that use them.
  void* reserve(size_t bytes) {
    if (bytes > capacity_) {
      const size_t capacity = std::max({bytes, capacity_ + capacity_ / 2, size_t{4096}});
      data_.reset();
      capacity_ = 0;
      void* data = nullptr;
      check(cudaMalloc(&data, capacity), "allocating scratch memory");
      data_.reset(data);
      capacity_ = capacity;
    }
    return data_.get();
  }
  void* data() const { return data_.get(); }
  bool has_room(size_t bytes) const { return bytes <= capacity_; }

 private:
  struct Free {
    void operator()(void* data) const { cudaFree(data); }
  };
  std::unique_ptr<void, Free> data_;
  size_t capacity_ = 0;
};

struct Upload {
  std::vector<int32_t> values;
  Buffer buffer;
};

}  // namespace

struct Workspace {
  explicit Workspace(int ordinal) : device(query_device(ordinal)) {}

  Device device;
  std::mutex mutex;
  std::vector<Buffer> scratch;  // a call's nth request gets the nth buffer
  std::list<Upload> uploads;    // most recently used first
  int64_t scratch_version = 0;
  std::map<std::pair<const void*, int>, std::optional<int>> answers;
};

class Workspaces {
 public:
  Workspace& of(cudaStream_t stream) {
    int ordinal = 0;
    check(cudaGetDevice(&ordinal), "finding the current GPU");
    const std::lock_guard<std::mutex> lock(mutex_);
    return by_stream_.try_emplace({ordinal, stream}, ordinal).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int, cudaStream_t>, Workspace> by_stream_;
};

std::shared_ptr<Workspaces> shared_workspaces() {
  static std::mutex mutex;
  static std::weak_ptr<Workspaces> shared;
  const std::lock_guard<std::mutex> lock(mutex);
  std::shared_ptr<Workspaces> workspaces = shared.lock();
  if (!workspaces) shared = workspaces = std::make_shared<Workspaces>();
  return workspaces;
}

std::shared_ptr<Workspaces> make_workspaces() { return std::make_shared<Workspaces>(); }

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

DeviceGuard::DeviceGuard(int ordinal) {
  check(cudaGetDevice(&before_), "finding the current GPU");
  check(cudaSetDevice(ordinal), "choosing the GPU");
}

DeviceGuard::~DeviceGuard() { cudaSetDevice(before_); }

Context::Context(Workspaces& workspaces, void* stream, const Mirror& sent)
    : stream_(static_cast<cudaStream_t>(stream)),
      workspace_(workspaces.of(stream_)),
      lock_(workspace_.mutex),
      sent_(sent) {}

const Device& Context::device() const { return workspace_.device; }

void* Context::scratch_bytes(size_t bytes) const {
  if (requests_ == workspace_.scratch.size()) workspace_.scratch.emplace_back();
  Buffer& buffer = workspace_.scratch[requests_++];
  workspace_.scratch_version += !buffer.has_room(bytes);
  return buffer.reserve(bytes);
}

std::optional<int>& Context::answer_to(const void* kernel, int question) const {
  return workspace_.answers[{kernel, question}];
}

int64_t Context::scratch_version() const { return workspace_.scratch_version; }

void Context::copy(void* to, const void* from, int64_t bytes) {
  overlaps = false;  // the kernel reads this state
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_), "copying a pool");
}

// Every layer of a step has the same indices, so only the first one sends them.
const int32_t* Context::upload(const int32_t* indices, int64_t count) {
  if (count == 0) return nullptr;
  if (sent_.holds(indices)) return sent_.on_device(indices);
  std::list<Upload>& uploads = workspace_.uploads;
  auto found = std::find_if(uploads.begin(), uploads.end(), [&](const Upload& upload) {
    return std::equal(indices, indices + count, upload.values.begin(), upload.values.end());
  });
  if (found == uploads.end()) {
    if (uploads.size() < kKeptUploads) uploads.emplace_back();
    found = std::prev(uploads.end());
    found->values.clear();
    std::vector<int32_t> values(indices, indices + count);  // pageable, so it is staged at once
    const size_t bytes = count * sizeof(int32_t);
    check(cudaMemcpyAsync(found->buffer.reserve(bytes), values.data(), bytes,
                          cudaMemcpyHostToDevice, stream_),
          "sending indices");
    found->values = std::move(values);
  }
  uploads.splice(uploads.begin(), uploads, found);
  return static_cast<const int32_t*>(found->buffer.data());
}

}  // namespace ssmrt::cuda
