// A transport plug-in for NVSHMEM 3.4. It hands each request of the proxy thread to card.py.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

using u64 = std::uint64_t;

// The wheel lacks the header of these. Only what is used has a name, but the sizes are exact,
// since NVSHMEM passes some by value.
struct Place {
  u64 address, unused[2];
};
struct CopyVerb {
  int operation, unused[5];
};
struct CopySize {
  u64 count;
  int bytes_each;
  u64 unused[2];
};
struct AtomicVerb {
  int operation, unused[3];
};
struct AtomicTarget {
  Place place;
  u64 unused[4], value;
};
struct AtomicSize {
  int unused, bytes;
};
struct Transport {
  int version;
  void* unused_0;
  int (*reach)(int* abilities);
  int (*connect)();
  int (*map)(char* handle, u64 address, u64 bytes, Transport*);
  int (*unmap)(char* handle, Transport*);
  int (*finalize)(Transport*);
  void* unused_1[2];
  int (*copy)(Transport*, int pe, CopyVerb, Place* target, Place* source, CopySize);
  int (*atomic)(Transport*, int pe, void*, AtomicVerb, AtomicTarget*, AtomicSize);
  void* fence;  // None, since the card keeps each sender's order.
  int (*quiet)(Transport*, int pe, int is_proxy);
  void* unused_2[8];
  int attributes, unused_3;
  bool unused_4, has_started;
  u64 unused_5[4];
  int own_pe;
  void* unused_6[2];
};
constexpr int kOperationPut = 1, kBarrierSignal = 8, kSignalSet = 9, kSignalAdd = 10;
constexpr int kProxyWritesAndAtomics = 1 << 4 | 1 << 6, kIsConnected = 1 << 1;

// As card.py reads them.
enum Kind : u64 { kMap, kUnmap, kQuiet, kPut, kSet, kAdd };
struct Request {
  Kind kind;
  u64 from, to, target, value, source;
  char ipc_handle[64];
};

// It needs no lock: the heap is mapped before the proxy starts, and unmapped after it ends.
int card = -1;
char host_name[64];

int fail(const char* what, long detail) {
  std::fprintf(stderr, "proxy_transport on %s: %s (%ld)\n", host_name, what, detail);
  return 1;
}

Request request(Kind kind, const Transport* self, u64 to, u64 target = 0, u64 value = 0,
                u64 source = 0) {
  return {kind, u64(self->own_pe), to, target, value, source, {}};
}

int post(const Request& one) {
  const bool is_sent = send(card, &one, sizeof one, MSG_NOSIGNAL) == sizeof one;
  return is_sent ? 0 : fail("the card takes no requests, with errno", errno);
}

int post_and_wait(const Request& one) {
  if (post(one)) return 1;
  char answer;
  return recv(card, &answer, 1, 0) == 1 ? 0 : fail("the card has gone, with errno", errno);
}

template <typename... Arguments>
int call_driver(const char* name, Arguments... arguments) {
  void* const function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  const int status =
      function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
  return status ? fail(name, status) : 0;
}

// The heap is one allocation, which NVSHMEM registers in pieces. The first stands for all.
int map(char* handle, u64 address, u64, Transport* self) {
  Request one = request(kMap, self, self->own_pe);
  if (call_driver("cuMemGetAddressRange_v2", &one.target, &one.value, address)) return 1;
  if (address != one.target) return 0;
  *handle = 1;  // NVSHMEM does not release a handle of zeros.
  return call_driver("cuIpcGetMemHandle", one.ipc_handle, address) || post_and_wait(one);
}

int unmap(char*, Transport* self) { return post_and_wait(request(kUnmap, self, self->own_pe)); }

int copy(Transport* self, int pe, CopyVerb verb, Place* target, Place* source, CopySize size) {
  if (verb.operation != kOperationPut) return fail("this copy is no put", verb.operation);
  const u64 bytes = size.count * size.bytes_each;
  return post(request(kPut, self, pe, target->address, bytes, source->address));
}

int atomic(Transport* self, int pe, void*, AtomicVerb verb, AtomicTarget* target, AtomicSize size) {
  const bool sets = verb.operation == kSignalSet || verb.operation == kBarrierSignal;
  if (!sets && verb.operation != kSignalAdd) return fail("this is no signal", verb.operation);
  if (size.bytes != 8) return fail("a signal has the wrong size", size.bytes);
  return post(request(sets ? kSet : kAdd, self, pe, target->place.address, target->value));
}

// Only the proxy has sent anything.
int quiet(Transport* self, int pe, int is_proxy) {
  return is_proxy ? post_and_wait(request(kQuiet, self, pe)) : 0;
}

}  // namespace

extern "C" void plug_in(int socket, const char* name) {
  card = socket;
  std::snprintf(host_name, sizeof host_name, "%s", name);
}

// NVSHMEM maps the GPU of any rank whose host has the same name.
extern "C" int gethostname(char* name, std::size_t size) {
  utsname machine;
  if (uname(&machine)) return -1;
  std::snprintf(name, size, "%s", *host_name ? host_name : machine.nodename);
  return 0;
}

extern "C" int nvshmemt_init(void** result, void*, int version) {
  if (card < 0) return fail("plug_in() has not been called", 0);
  auto* const self = static_cast<Transport*>(std::calloc(1, sizeof(Transport)));
  self->version = version;
  // Of every rank: NVSHMEM's barriers use the proxy within a host too.
  self->reach = [](int* abilities) { return *abilities = kProxyWritesAndAtomics, 0; };
  self->connect = [] { return 0; };
  self->finalize = [](Transport* ended) { return std::free(ended), 0; };
  self->map = map;
  self->unmap = unmap;
  self->copy = copy;
  self->atomic = atomic;
  self->quiet = quiet;
  self->attributes = kIsConnected;
  self->has_started = true;
  *result = self;
  return 0;
}
