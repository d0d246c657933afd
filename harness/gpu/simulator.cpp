// Two "cuda" devices for a CPU build of torch. Their tensors are ordinary, and lie in host memory.
//
// A copy that CUDA could run later is run as late as CUDA allows: when its stream is waited for, or
// when a kernel behind it on that stream runs. So a wait that is missing gives wrong bytes.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>

extern "C" {  // From Python.h, which need not be installed.
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

using namespace at;

namespace {

constexpr int kDevices = 2;
using StreamKey = std::pair<int, long>;

// What the tests read and set. `simulator.py` has the same fields.
struct Counters {
  long operations, waits, touched, contexts, bytes, peak, threads, queued, pin_fails, has_error;
} counters;

struct Point {
  StreamKey stream;
  long position;
};

struct Work {
  Tensor to, from;
  std::optional<Point> after;
};

struct Queue {
  std::deque<Work> waiting;
  long done = 0;
};

// Whoever has this lock may need the GIL, to copy or drop a tensor that Python knows. So a thread
// lets go of the GIL while it waits for the lock.
struct Mutex : std::recursive_mutex {
  void lock() {
    if (try_lock()) return;
    void* python_thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    std::recursive_mutex::lock();
    if (python_thread) PyEval_RestoreThread(python_thread);
  }
};

// Never destroyed: tensors may be freed after the statics are.
auto& mutex = *new Mutex;
auto& queues = *new std::map<StreamKey, Queue>;
auto& pinned = *new std::map<const char*, size_t>;
auto& sizes = *new std::map<void*, size_t>;
auto& callers = *new std::set<pthread_t>;
long streams_made = 0;
thread_local int current = 0, depth = 0;
thread_local long current_streams[kDevices];

struct Inside {
  Inside() { ++depth; }
  ~Inside() { --depth; }
};

void touch(int device) {
  std::lock_guard lock(mutex);
  counters.touched |= 1 << device;
  counters.contexts |= 1 << device;
  callers.insert(pthread_self());
  counters.threads = callers.size();
}

int index_of(Device device) { return device.has_index() ? device.index() : current; }
StreamKey key_of(const Stream& stream) { return {stream.device_index(), stream.id()}; }
StreamKey stream_on(int device) { return {device, current_streams[device]}; }

Point end_of(StreamKey stream) {
  std::lock_guard lock(mutex);
  return {stream, queues[stream].done + static_cast<long>(queues[stream].waiting.size())};
}

void reach(Point point) {
  std::lock_guard lock(mutex);
  c10::InferenceMode no_autograd;
  auto& queue = queues[point.stream];
  while (queue.done < point.position) {
    Work work = std::move(queue.waiting.front());
    queue.waiting.pop_front();
    ++queue.done;
    work.after ? reach(*work.after) : (void)work.to.copy_(work.from);
  }
}

void wait_for(Point point) {
  touch(point.stream.first);
  counters.waits += !depth;
  reach(point);
}

void launch(int device, bool is_memset = false) {
  touch(device);
  counters.operations += !depth;
  if (!depth && !is_memset && std::exchange(counters.has_error, 0)) {
    TORCH_CHECK(false, "CUDA error: an earlier call has failed");
  }
  reach(end_of(stream_on(device)));
}

bool is_pinned(const void* address) {
  std::lock_guard lock(mutex);
  auto after = pinned.upper_bound(static_cast<const char*>(address));
  return after != pinned.begin() && (--after, address < after->first + after->second);
}

// CUDA refuses a copy that begins in one pinned range and ends beyond it.
void check_pinned_range(const Tensor& host) {
  auto* first = static_cast<const char*>(host.const_data_ptr());
  if (!host.is_contiguous() || !is_pinned(first)) return;
  auto range = --pinned.upper_bound(first);
  TORCH_CHECK(first + host.nbytes() <= range->first + range->second, "CUDA error: invalid argument");
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream made(int device, long id) {
    return Stream(Stream::UNSAFE, Device(kCUDA, device), id);
  }
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device device) const override { current = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current = index_of(device); }
  Device exchangeDevice(Device device) const override {
    return Device(kCUDA, std::exchange(current, index_of(device)));
  }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Stream getStream(Device d) const override {
    return made(index_of(d), current_streams[index_of(d)]);
  }
  Stream getDefaultStream(Device d) const override { return made(index_of(d), 0); }
  Stream getNewStream(Device d, int) const override {
    touch(index_of(d));
    return made(index_of(d), ++streams_made);
  }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override {
    return made(s.device_index(), std::exchange(current_streams[s.device_index()], s.id()));
  }
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    touch(s.device_index());
    delete static_cast<Point*>(std::exchange(*event, new Point(end_of(key_of(s)))));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Point*>(event);
  }
  void block(void* event, const Stream& s) const override {
    std::lock_guard lock(mutex);
    if (event) queues[key_of(s)].waiting.push_back({{}, {}, *static_cast<Point*>(event)});
  }
  void synchronizeEvent(void* event) const override {
    if (event) wait_for(*static_cast<Point*>(event));
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  void synchronizeStream(const Stream& s) const override { wait_for(end_of(key_of(s))); }
  bool queryStream(const Stream& s) const override { return synchronizeStream(s), true; }
  void synchronizeDevice(DeviceIndex index) const override {
    std::lock_guard lock(mutex);
    int device = index < 0 ? current : index;
    wait_for(end_of(stream_on(device)));
    for (auto& [stream, queue] : queues) {
      if (stream.first == device) reach(end_of(stream));
    }
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// New memory is filled with 0xA5, so that reading it too soon shows.
void* garbage(size_t size) {
  return size ? memset(aligned_alloc(512, (size + 511) / 512 * 512), 0xA5, size) : nullptr;
}

struct DeviceMemory final : c10::Allocator {
  static void release(void* memory) {
    std::lock_guard lock(mutex);
    counters.bytes -= sizes[memory];
    sizes.erase(memory);
    free(memory);
  }
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    void* memory = garbage(size);
    touch(current);
    sizes[memory] = size;
    counters.peak = std::max(counters.peak, counters.bytes += size);
    return {memory, memory, release, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} device_memory;

struct PinnedMemory final : c10::Allocator {
  static void release(void* memory) {
    std::lock_guard lock(mutex);
    pinned.erase(static_cast<char*>(memory));
    free(memory);
  }
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    void* memory = garbage(size);
    touch(current);
    pinned[static_cast<char*>(memory)] = size;
    return {memory, memory, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_memory;

int is_registered = (c10::SetAllocator(kCUDA, &device_memory), 1);

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto keep = [storage = tensor.storage()](void*) {};
  auto* data = const_cast<void*>(tensor.const_data_ptr());
  auto host = from_blob(data, tensor.sizes(), tensor.strides(), keep, tensor.options().device(kCPU));
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
template <class T>
using Maybe = std::optional<T>;

Tensor empty_(IntArrayRef size, Maybe<ScalarType> dtype, Maybe<Layout>, Maybe<Device> device,
              Maybe<bool>, Maybe<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided_(IntArrayRef size, IntArrayRef strides, Maybe<ScalarType> dtype, Maybe<Layout>,
                      Maybe<Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard guard(device);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(size, strides, &device_memory, keys, type);
}

void resize_storage(c10::StorageImpl* storage, size_t size) {
  c10::DeviceGuard guard(storage->device());
  reach(end_of(stream_on(current)));
  auto memory = device_memory.allocate(size);
  if (size && storage->data()) memcpy(memory.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(size);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, Maybe<MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage().unsafeGetStorageImpl(), needed);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size,
                    IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  strides.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, strides);
  impl->set_storage_offset(offset);
  return tensor;
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  std::lock_guard lock(mutex);
  int device = (from.is_cpu() ? to : from).device().index();
  Tensor target = on_host(to), source = on_host(from);
  bool crosses = to.is_cpu() || from.is_cpu();
  bool is_pageable = crosses && !is_pinned((to.is_cpu() ? to : from).const_data_ptr());
  if (crosses) check_pinned_range(to.is_cpu() ? to : from);
  if (non_blocking && !(is_pageable && to.is_cpu())) {
    touch(device);
    ++counters.operations;
    ++counters.queued;
    queues[stream_on(device)].waiting.push_back({target, is_pageable ? source.clone() : source});
    return to;
  }
  launch(device, true);
  counters.waits += crosses && !depth;
  target.copy_(source);
  return to;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  Tensor target = to;
  return copy(target, from, false);
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

Scalar item(const Tensor& tensor) {
  wait_for(end_of(stream_on(tensor.device().index())));
  return on_host(tensor).item();
}

Tensor as_strided_(const Tensor& tensor, IntArrayRef size, IntArrayRef strides, Maybe<int64_t> at) {
  return native::as_strided_tensorimpl(tensor, size, strides, at);
}

// Any other kernel runs at once, as the CPU's, after what is queued before it.
void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  int device = current;
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    auto tensors = argument.isTensorList() ? argument.toTensorVector() : std::vector<Tensor>();
    if (argument.isTensor()) tensors.push_back(argument.toTensor());
    for (const auto& tensor : tensors) {
      if (tensor.defined() && tensor.is_cuda()) device = tensor.device().index();
    }
  }
  launch(device, op.schema().name() == "aten::zero_");
  Inside inside;
  native::cpu_fallback(op, stack);
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return counters.contexts >> index & 1; }
  bool isPinnedPtr(const void* address) const override { return ::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace c10d {  // DDP wants a timer for each kind of device.
struct NoTimer : Timer {
  NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)
}  // namespace c10d

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty_);
  m.impl("empty_strided", empty_strided_);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Tensor", native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("as_strided", as_strided_);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("copy_", copy);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("_local_scalar_dense", item);
  m.impl("record_stream", [](Tensor&, Stream) {});
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&kernel>()); }

TORCH_LIBRARY(simulator, m) {
  m.def("on_host", [](const Tensor& tensor) {
    if (tensor.is_cuda()) launch(tensor.device().index());
    return on_host(tensor);
  });
}

extern "C" {
Counters* simulator_counters() { return &counters; }
void simulator_resize(c10::StorageImpl* storage, size_t size) { resize_storage(storage, size); }
void simulator_touch(int device) { touch(device); }

void simulator_reset() {
  std::lock_guard lock(mutex);
  callers.clear();
  counters = {.contexts = counters.contexts, .bytes = counters.bytes, .peak = counters.bytes};
}

int simulator_pin(char* address, size_t size) {
  std::lock_guard lock(mutex);
  touch(current);
  if (counters.pin_fails) return counters.has_error = 1;
  pinned[address] = size;
  return 0;
}

int simulator_unpin(char* address) {
  std::lock_guard lock(mutex);
  touch(current);
  return !pinned.erase(address);
}
}
