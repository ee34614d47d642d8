// Preloaded into nsys itself, and never into the server. nsys copies the environment of every
// process that it may read into its report. With this, each has none, and no arguments either.

#undef _FORTIFY_SOURCE  // It would define the functions below itself.

#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

namespace {

bool is_file_of_a_process(const char* path, const char* pattern) {
  return path && strncmp(path, "/proc/", 6) == 0 && fnmatch(pattern, path, 0) == 0;
}

bool is_environment(const char* path) { return is_file_of_a_process(path, "/proc/*/environ"); }

bool is_private(const char* path) {
  return is_environment(path) || is_file_of_a_process(path, "/proc/[0-9]*/cmdline");
}

// A file with nothing of an environment, and the first word of a command line.
int open_stand_in(const char* path) {
  const int real = openat(AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
  if (real < 0) return -1;
  char text[4096] = {};
  const bool has_text = !is_environment(path) && read(real, text, sizeof text - 1) > 0;
  close(real);
  // A process that has set its own title has spaces between its arguments.
  const size_t length = strcspn(text, " ");
  text[length] = '\0';
  const int copy = int(syscall(SYS_memfd_create, "process", 1 /* MFD_CLOEXEC */));
  if (copy >= 0 && has_text && pwrite(copy, text, length + 1, 0) < 0) {
    close(copy);
    return -1;
  }
  return copy;
}

FILE* open_stream(const char* name, const char* path, const char* mode) {
  using Open = FILE*(const char*, const char*);
  if (!is_private(path)) return reinterpret_cast<Open*>(dlsym(RTLD_NEXT, name))(path, mode);
  const int descriptor = open_stand_in(path);
  return descriptor < 0 ? nullptr : fdopen(descriptor, "r");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

FILE* fopen(const char* path, const char* mode) { return open_stream("fopen", path, mode); }

FILE* fopen64(const char* path, const char* mode) { return open_stream("fopen64", path, mode); }

int open(const char* path, int flags, ...) {
  if (is_private(path)) return open_stand_in(path);
  va_list rest;
  va_start(rest, flags);
  const bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return openat(AT_FDCWD, path, flags, mode);
}

int open64(const char* path, int flags, ...) __attribute__((alias("open")));
}
#pragma GCC visibility pop
