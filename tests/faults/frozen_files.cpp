// Preloaded into a job, this makes the dump folder hang as a lost NFS server does, once `frozen`
// is set.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

extern "C" {

volatile int frozen = 0;
static const char* const folder = getenv("DEEP_EP_FAST_DUMP_DIR");

static void hang_at(const char* path) {
  while (frozen && strstr(path, folder)) pause();
}

// The C library's names are given to the assembler, which avoids a clash with its headers.
int frozen_mkdir(const char* path, mode_t mode) asm("mkdir");
int frozen_open(const char* path, int flags, mode_t mode) asm("open64");
int frozen_unlink(const char* path) asm("unlink");
ssize_t frozen_pwrite(int file, const void* data, size_t bytes, off_t at) asm("pwrite");

int frozen_mkdir(const char* path, mode_t mode) {
  hang_at(path);
  return syscall(SYS_mkdirat, AT_FDCWD, path, mode);
}

int frozen_open(const char* path, int flags, mode_t mode) {
  hang_at(path);
  return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int frozen_unlink(const char* path) {
  hang_at(path);
  return syscall(SYS_unlinkat, AT_FDCWD, path, 0);
}

ssize_t frozen_pwrite(int file, const void* data, size_t bytes, off_t at) {
  hang_at(folder);  // Only dumps are written in this way.
  return syscall(SYS_pwrite64, file, data, bytes, at);
}
}
