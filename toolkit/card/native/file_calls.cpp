// A system call fails on guarded memory where an instruction would fault, so these check their buffer first.
#include <dlfcn.h>

#include "card.h"

// Each takes at most four integers or pointers.
#define CHECKED(name, buffer, size, is_write) \
  long name##_checked(long, long, long, long) asm(#name); \
  long name##_checked(long first, long second, long third, long fourth) { \
    static auto* original = reinterpret_cast<decltype(&name##_checked)>(dlsym(RTLD_NEXT, #name)); \
    card::Access access = {reinterpret_cast<void*>(buffer), size_t(size), is_write}; \
    card::report_host_access(access); \
    card::Unguarded unguarded(access); \
    return original(first, second, third, fourth); \
  }

extern "C" {

CHECKED(read, second, third, true) CHECKED(pread64, second, third, true) CHECKED(recv, second, third, true)
CHECKED(write, second, third, false) CHECKED(pwrite64, second, third, false) CHECKED(send, second, third, false)
CHECKED(fread, first, second * third, true) CHECKED(fwrite, first, second * third, false)

}  // extern "C"
