// The part of CUDA's driver API that we use. It is declared here and found at run time, so that
// this module builds without the CUDA toolkit and imports without a GPU.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>

#include "../protocol.h"

namespace deep_ep_fast {

struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace cu {

using Result = int;
using Handle = void*;  // A context, module, function, stream, event, graph, node or user object.
using Address = u64;

struct Uuid {
  char bytes[16];
};

using PhysicalMemory = u64;

struct MemoryLocation {
  int type, id;
};

struct MemoryProperties {
  int type, handle_kinds;
  MemoryLocation location;
  u64 unused[2];
};

struct MemoryAccess {
  MemoryLocation location;
  int flags;
};

struct LaunchAttribute {
  int id;
  alignas(8) int value;
  char rest_of_value[60];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned num_attributes;
};

constexpr Result kSuccess = 0, kNotReady = 600;
constexpr unsigned kLazyEnablePeerAccess = 1, kNonBlockingStream = 1, kEventWithoutTiming = 2;
constexpr unsigned kPortableMappedHostMemory = 3;
constexpr unsigned kExternalEvent = 1;  // Under capture: a node that waits or records on replay.
constexpr unsigned kNoDestructorSync = 1, kMoveUserObject = 1;
constexpr int kRelaxedCaptureMode = 2, kPinned = 1, kReadAndWrite = 3;
constexpr int kDeviceLocation = 1, kNumaLocation = 3, kDescriptorHandle = 1, kFabricHandle = 8;
constexpr int kProgrammaticStreamSerialization = 6;                // A launch attribute.
constexpr int kMaxDynamicSharedBytes = 8, kStaticSharedBytes = 1;  // Function attributes.
constexpr int kMaxSharedBytesPerBlock = 97;                        // A device attribute.
constexpr int kPeerAccess = 2, kPeerAtomics = 3;                   // Attributes of a device pair.

// X(our name, exported symbol, parameters)
#define DEEP_EP_FAST_DRIVER_API(X)                                                                 \
  X(error_name, cuGetErrorName, Result, const char**)                                              \
  X(device_count, cuDeviceGetCount, int*)                                                          \
  X(device_uuid, cuDeviceGetUuid_v2, Uuid*, int)                                                   \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                        \
  X(pair_attribute, cuDeviceGetP2PAttribute, int*, int, int, int)                                  \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, Handle*, int)                                \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                     \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                      \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                                \
  X(sync_context, cuCtxSynchronize, )                                                              \
  X(allocate, cuMemAlloc_v2, Address*, size_t)                                                     \
  X(free, cuMemFree_v2, Address)                                                                   \
  X(allocate_host, cuMemHostAlloc, void**, size_t, unsigned)                                       \
  X(free_host, cuMemFreeHost, void*)                                                               \
  X(host_device_address, cuMemHostGetDevicePointer_v2, Address*, void*, unsigned)                  \
  X(set_bytes, cuMemsetD8Async, Address, unsigned char, size_t, Handle)                            \
  X(upload, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Handle)                            \
  X(download, cuMemcpyDtoHAsync_v2, void*, Address, size_t, Handle)                                \
  X(copy, cuMemcpyDtoDAsync_v2, Address, Address, size_t, Handle)                                  \
  X(address_range, cuMemGetAddressRange_v2, Address*, size_t*, Address)                            \
  X(export_memory, cuIpcGetMemHandle, MemoryHandle::Words*, Address)                               \
  X(map_memory, cuIpcOpenMemHandle_v2, Address*, MemoryHandle::Words, unsigned)                    \
  X(unmap_memory, cuIpcCloseMemHandle, Address)                                                    \
  X(context_device, cuCtxGetDevice, int*)                                                          \
  X(create_physical, cuMemCreate, PhysicalMemory*, size_t, const MemoryProperties*, u64)           \
  X(release_physical, cuMemRelease, PhysicalMemory)                                                \
  X(export_physical, cuMemExportToShareableHandle, void*, PhysicalMemory, int, u64)                \
  X(import_physical, cuMemImportFromShareableHandle, PhysicalMemory*, const void*, int)            \
  X(reserve_addresses, cuMemAddressReserve, Address*, size_t, size_t, Address, u64)                \
  X(free_addresses, cuMemAddressFree, Address, size_t)                                             \
  X(map_physical, cuMemMap, Address, size_t, size_t, PhysicalMemory, u64)                          \
  X(unmap_physical, cuMemUnmap, Address, size_t)                                                   \
  X(set_access, cuMemSetAccess, Address, size_t, const MemoryAccess*, size_t)                      \
  X(load_module, cuModuleLoadData, Handle*, const void*)                                           \
  X(unload_module, cuModuleUnload, Handle)                                                         \
  X(find_function, cuModuleGetFunction, Handle*, Handle, const char*)                              \
  X(function_attribute, cuFuncGetAttribute, int*, int, Handle)                                     \
  X(set_function_attribute, cuFuncSetAttribute, Handle, int, int)                                  \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                         \
  X(version, cuDriverGetVersion, int*)                                                             \
  X(create_stream, cuStreamCreate, Handle*, unsigned)                                              \
  X(destroy_stream, cuStreamDestroy_v2, Handle)                                                    \
  X(sync_stream, cuStreamSynchronize, Handle)                                                      \
  X(capture_info, cuStreamGetCaptureInfo_v2, Handle, int*, u64*, Handle*, const Handle**, size_t*) \
  X(stream_wait, cuStreamWaitEvent, Handle, Handle, unsigned)                                      \
  X(create_event, cuEventCreate, Handle*, unsigned)                                                \
  X(destroy_event, cuEventDestroy_v2, Handle)                                                      \
  X(record_event, cuEventRecordWithFlags, Handle, Handle, unsigned)                                \
  X(add_record_node, cuGraphAddEventRecordNode, Handle*, Handle, const Handle*, size_t, Handle)    \
  X(create_user_object, cuUserObjectCreate, Handle*, void*, void (*)(void*), unsigned, unsigned)   \
  X(retain_user_object, cuGraphRetainUserObject, Handle, Handle, unsigned, unsigned)               \
  X(query_event, cuEventQuery, Handle)

void check(Result result, const char* symbol);

// `driver().f(...)` throws CudaError. `driver().f.unchecked(...)` returns the result.
template <class... Parameters>
struct Function {
  Result (*unchecked)(Parameters...);
  const char* symbol;

  void operator()(Parameters... arguments) const { check(unchecked(arguments...), symbol); }
};

struct Driver {
#define X(name, symbol, ...) Function<__VA_ARGS__> name;
  DEEP_EP_FAST_DRIVER_API(X)
#undef X
};

const Driver& driver();

// The context that torch uses on this device.
Handle primary_context(int device);

class ContextScope {
 public:
  explicit ContextScope(Handle context) { driver().push_context(context); }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    Handle popped;
    driver().pop_context.unchecked(&popped);
  }
};

// Lets this thread allocate, map and query without breaking a graph capture in another.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { driver().exchange_capture_mode.unchecked(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { driver().exchange_capture_mode.unchecked(&mode_); }

 private:
  int mode_ = kRelaxedCaptureMode;
};

// Freeing memory waits for the GPU, so it happens on a thread of its own. Errors are dropped.
void release_in_background(Handle context, std::function<void()> release);
void await_background_releases(double seconds);

// A thread that is inside the driver while the process ends can crash it. This waits briefly for
// the releases, and makes those that only wait for peers give up.
void prepare_for_exit();
bool is_exiting();

}  // namespace cu
}  // namespace deep_ep_fast
