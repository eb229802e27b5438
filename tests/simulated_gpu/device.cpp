// A device that torch takes for "cuda". It has host memory and the CPU's kernels, and CUDA's rules.
//
// Every operator that reaches a CUDA kernel comes to `run_on_host` instead. That checks the call as CUDA would, labels
// the tensors as CPU ones, runs the CPU's kernel or a stand-in written in Python, and labels them back.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <mutex>
#include <set>

using namespace c10;

// `native.State` has the same fields.
struct State {
  int64_t device_count = 0;
  int64_t capacity = 0;  // bytes, like the next five
  int64_t outside_cache = 0;  // what CUDA's context and NCCL hold
  int64_t allocated = 0;
  int64_t peak_allocated = 0;
  int64_t reserved = 0;  // torch's cache, which grows with `allocated` and shrinks only when it is emptied
  int64_t peak_reserved = 0;
  int64_t host_syncs = 0;
  int64_t sync_debug_mode = 0;
  int64_t marks_unwritten = 1;  // if not, memory that nothing writes takes none of the host's
};

extern "C" {
State simulated_state;
}

namespace {

State& state = simulated_state;
thread_local DeviceIndex current_index = 0;
thread_local StreamId current_stream = 0;

Device with_index(Device device) {
  return device.has_index() ? device : Device(kCUDA, current_index);
}

void note_host_sync(const std::string& cause) {
  state.host_syncs++;
  if (state.sync_debug_mode == 1) {
    TORCH_WARN("called a synchronizing CUDA operation: ", cause);
  }
  TORCH_CHECK(state.sync_debug_mode != 2, "called a synchronizing CUDA operation: ", cause);
}

// ---------------------------------------------------------------------------------------------------------- memory

constexpr int64_t kBlockBytes = 512;  // the caching allocator rounds up to this
constexpr int kUnwritten = 0xFF;      // NaN in every floating dtype, and -1 as an index
std::mutex memory_mutex;

struct Block {
  DataPtr host_memory;
  int64_t bytes;
};

void release_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard<std::mutex> lock(memory_mutex);
  state.allocated -= block->bytes;
}

void charge(int64_t bytes) {
  std::lock_guard<std::mutex> lock(memory_mutex);
  TORCH_CHECK_WITH(OutOfMemoryError, state.allocated + bytes + state.outside_cache <= state.capacity,
                   "CUDA out of memory. Tried to allocate ", bytes, " bytes beside ", state.allocated, ".");
  state.allocated += bytes;
  state.peak_allocated = std::max(state.peak_allocated, state.allocated);
  state.reserved = std::max(state.reserved, state.allocated);
  state.peak_reserved = std::max(state.peak_reserved, state.reserved);
}

// Counts host memory as the device's until it is freed. If the device is full, `host_memory` is left as it is.
DataPtr as_device_memory(DataPtr& host_memory, size_t size, Device device) {
  int64_t bytes = (size + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  charge(bytes);
  void* data = host_memory.get();
  return DataPtr(data, new Block{std::move(host_memory), bytes}, &release_block, device);
}

DataPtr allocate_unwritten(size_t size, Device device) {
  DataPtr host_memory = GetCPUAllocator()->allocate(size);
  if (size && state.marks_unwritten) {
    std::memset(host_memory.get(), kUnwritten, size);
  }
  return as_device_memory(host_memory, size, device);
}

// A CPU kernel's temporaries are not a GPU's, so memory counts from when a kernel hands it out.
void adopt(const Storage& storage, Device device) {
  DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (data.get() && data.get_deleter() != &release_block) {
    data = as_device_memory(data, storage.nbytes(), device);
  }
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t size) override { return allocate_unwritten(size, Device(kCUDA, current_index)); }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} device_memory;

// ------------------------------------------------------------------------------------------ labels and generators

// The fields are protected, and a derived class may name them.
struct TensorLabel : TensorImpl {
  static void set(TensorImpl* tensor, Device device) {
    tensor->_change_backend_component_keys(device);
    tensor->*(&TensorLabel::device_opt_) = device;
  }
};

struct GeneratorLabel : GeneratorImpl {
  static void set(GeneratorImpl* generator, Device device) {
    generator->*(&GeneratorLabel::device_) = device;
    generator->*(&GeneratorLabel::key_set_) = DispatchKeySet(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  }
};

void label(const Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

void label(const at::Tensor& tensor, Device device) {
  TensorLabel::set(tensor.unsafeGetTensorImpl(), device);
  label(tensor.storage(), device);
}

void label(const at::Generator& generator, Device device) {
  GeneratorLabel::set(generator.unsafeGetGeneratorImpl(), device);
}

at::Generator new_generator(DeviceIndex index) {
  at::Generator generator = at::detail::createCPUGenerator();
  label(generator, with_index(Device(kCUDA, index)));
  return generator;
}

std::vector<at::Generator> default_generators;

// Some CPU kernels take no generator. So for the length of a call, the CPU's default one has the device's state.
void swap_with_cpu_generator(at::Generator of_device) {
  at::Generator of_cpu = at::detail::getDefaultCPUGenerator();
  at::Tensor cpu_state = of_cpu.get_state();
  of_cpu.set_state(of_device.get_state());
  of_device.set_state(cpu_state);
}

// -------------------------------------------------------------------------------- devices, streams and events

// Work is done when its call returns, so streams are only numbers, and an event is a time.
struct DeviceGuardImpl : impl::DeviceGuardImplInterface {
  using Time = std::chrono::steady_clock::time_point;

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return state.device_count; }
  Device getDevice() const override { return Device(kCUDA, current_index); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = with_index(device).index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < state.device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return Stream(Stream::UNSAFE, with_index(device), current_stream); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::UNSAFE, with_index(device), 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> count;
    return Stream(Stream::UNSAFE, with_index(device), ++count);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_stream = stream.id();
    return before;
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { note_host_sync("a stream's synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { note_host_sync("a device's synchronize"); }

  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    delete static_cast<Time*>(*event);
    *event = new Time(std::chrono::steady_clock::now());
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Time*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { note_host_sync("an event's synchronize"); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Time*>(end) - *static_cast<Time*>(start)).count();
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return state.device_count > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return state.device_count; }
  DeviceIndex deviceCount() const override { return state.device_count; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(with_index(Device(kCUDA, index)).index());
  }
};

// ------------------------------------------------------------------------------------------------------- one call

template <class Visit>
void for_each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) {
      for_each_tensor(item, visit);
    }
  }
}

// The size of their result, or the result itself, has to reach the host.
const std::set<std::string> kReadsValues = {
    "aten::_local_scalar_dense", "aten::nonzero",  "aten::masked_select", "aten::bincount",          "aten::equal",
    "aten::_unique",             "aten::_unique2", "aten::unique_dim",    "aten::unique_consecutive"};
const std::set<std::string> kIndexes = {"aten::index", "aten::_index_put_impl_"};
const std::set<std::string> kAllocates = {"aten::empty", "aten::empty_strided"};

// The arguments of a call, sorted by where they are. Making one checks CUDA's rules.
class Call {
 public:
  Call(const FunctionSchema& schema, torch::jit::Stack& stack) : name_(schema.name()), syncs_(kReadsValues.count(name_)) {
    auto values = stack.end() - schema.arguments().size();
    for (size_t position = 0; position < schema.arguments().size(); position++) {
      add(schema.arguments()[position], values[position], position);
    }
    if (name_ == "aten::copy_") {
      syncs_ = !host_tensors_.empty() && !values[2].toBool() && values[0].toTensor().numel();
    } else if (name_ == "aten::repeat_interleave") {
      syncs_ = values[1].isNone();  // no output_size
    }
    // A rank that touches another's card takes memory there for a context, and NCCL refuses its tensors.
    const char* local_rank = std::getenv("LOCAL_RANK");
    TORCH_CHECK(!local_rank || device().index() == std::atoi(local_rank), "Local rank ", local_rank, " uses ", device(),
                " in ", name_);
    TORCH_CHECK(device().index() < state.device_count, "CUDA error: invalid device ordinal");
  }

  Device device() const { return device_.value_or(Device(kCUDA, current_index)); }
  bool syncs() const { return syncs_; }
  bool has_generator() const { return !generators_.empty(); }

  void label_as_host() const {
    for (const auto& [tensor, _] : tensors_) label(tensor, Device(kCPU));
    for (const auto& storage : storages_) label(storage, Device(kCPU));
    for (const auto& generator : generators_) label(generator, Device(kCPU));
  }

  void label_as_device() const {
    for (const auto& storage : storages_) label(storage, device());
    for (const auto& [tensor, device] : tensors_) label(tensor, device);
    for (const auto& generator : generators_) label(generator, device());
  }

  void take_results(ArrayRef<IValue> results) const {
    for (const auto& [tensor, device] : tensors_) {
      adopt(tensor.storage(), device);  // the kernel may have resized it
    }
    for (const IValue& result : results) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        if (tensor.is_cuda() || is_host_argument(tensor)) {
          return;
        }
        label(tensor, device());
        adopt(tensor.storage(), device());
        if (state.marks_unwritten && kAllocates.count(name_) && tensor.storage().nbytes()) {
          std::memset(tensor.storage().mutable_data(), kUnwritten, tensor.storage().nbytes());
        }
      });
    }
  }

 private:
  void add(const Argument& argument, IValue& value, size_t position) {
    bool is_index = kIndexes.count(name_) && position == 1;
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      // A mask is turned into positions, and indices on the host are copied over.
      syncs_ |= is_index && (tensor.scalar_type() == kBool || !tensor.is_cuda());
      if (tensor.is_cuda()) {
        meet(tensor.device());
        tensors_.emplace_back(tensor, tensor.device());
        storages_.push_back(tensor.storage());  // `set_` takes it from the tensor, and others may share it
        return;
      }
      bool is_scalar = tensor.dim() == 0 && value.isTensor() && !is_written;
      TORCH_CHECK(is_scalar || is_index || name_ == "aten::copy_",
                  "Expected all tensors to be on the same device, but found cuda and cpu in ", name_);
      host_tensors_.push_back(tensor);
    });
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device_ = with_index(value.toDevice());
      value = Device(kCPU);
    } else if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device().is_cuda(), "Expected a storage on cuda in ", name_);
      storages_.push_back(value.toStorage());
    } else if (value.isGenerator() && value.toGenerator().defined()) {
      TORCH_CHECK(value.toGenerator().device().is_cuda(), "Expected a 'cuda' device type for generator in ", name_);
      generators_.push_back(value.toGenerator());
    }
  }

  void meet(Device device) {
    TORCH_CHECK(!device_ || *device_ == device || name_ == "aten::copy_",
                "Expected all tensors to be on the same device, but found ", *device_, " and ", device, " in ", name_);
    device_ = device_.value_or(device);
  }

  bool is_host_argument(const at::Tensor& tensor) const {
    return std::any_of(host_tensors_.begin(), host_tensors_.end(), [&](auto& host) { return host.is_same(tensor); });
  }

  const std::string& name_;
  bool syncs_;
  std::optional<Device> device_;
  std::vector<std::pair<at::Tensor, Device>> tensors_;
  std::vector<at::Tensor> host_tensors_;
  std::vector<Storage> storages_;
  std::vector<at::Generator> generators_;
};

std::unordered_map<OperatorName, OperatorHandle> stand_ins;

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  Call call(op.schema(), *stack);
  if (call.syncs()) {
    note_host_sync(op.schema().name());
  }
  auto stand_in = stand_ins.find(op.operator_name());
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded) && !call.has_generator();
  auto swap_generators = [&] {
    if (draws) swap_with_cpu_generator(default_generators.at(call.device().index()));
  };
  {
    call.label_as_host();
    swap_generators();
    auto restore = make_scope_exit([&] {
      swap_generators();
      call.label_as_device();
    });
    (stand_in == stand_ins.end() ? op : stand_in->second).redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  call.take_results(torch::jit::last(*stack, op.schema().returns().size()));
}

void intercept(const OperatorName& name) {
  struct Quiet : WarningHandler {
    void process(const Warning&) override {}
  } quiet;
  WarningUtils::WarningHandlerGuard guard(&quiet);  // it would warn that a kernel is overridden
  auto kernel = KernelFunction::makeFromBoxedFunction<&run_on_host>();
  // Never freed, since that would take the kernel out again.
  new RegistrationHandleRAII(
      Dispatcher::singleton().registerImpl(name, DispatchKey::CUDA, kernel, std::nullopt, nullptr, "simulated"));
}

}  // namespace

// ------------------------------------------------------------------------------------------- what Python calls

// Before `import torch`, which looks the hooks up once. A CUDA build has registered its own by now, and these win.
extern "C" void simulated_register() {
  impl::DeviceGuardImplRegistrar(kCUDA, new DeviceGuardImpl());
  SetAllocator(kCUDA, &device_memory, /*priority=*/1);
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); }, REGISTRY_PREFERRED);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    bool has_kernel = op && (op->hasKernelForDispatchKey(DispatchKey::CPU) || op->hasKernelForDispatchKey(DispatchKey::CUDA));
    if (has_kernel && name.getNamespace() == "aten") {
      intercept(name);
    }
  }
  intercept({"aten::copy_", ""});
}

extern "C" void simulated_stand_in(const char* name, const char* overload, const char* stand_in) {
  stand_ins.emplace(OperatorName(name, overload), Dispatcher::singleton().findSchemaOrThrow(stand_in, ""));
  intercept({name, overload});
}

extern "C" void simulated_set_default_generator(int64_t index, GeneratorImpl* generator) {
  default_generators.resize(std::max<size_t>(default_generators.size(), index + 1));
  default_generators[index] = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

// Returns false if the device is full.
extern "C" bool simulated_resize_storage(StorageImpl* storage, size_t size) {
  try {
    DataPtr memory = allocate_unwritten(size, storage->device());
    if (size_t kept = std::min(size, storage->nbytes())) {
      std::memcpy(memory.get(), storage->data(), kept);
    }
    storage->set_data_ptr_noswap(std::move(memory));
    storage->set_nbytes(size);
    return true;
  } catch (const OutOfMemoryError&) {
    return false;
  }
}
