// What the guards need to know of the processor. Elsewhere than on x86-64, a page stays open once the host
// has touched bytes beside a copy's, so a later race on that page is missed.
#include <ucontext.h>

#include "card.h"

namespace card {

#ifdef __x86_64__
namespace {

constexpr greg_t FAULT_IS_WRITE = 2, TRAP_FLAG = 0x100;

// The bytes that an unmasked vector move covers. Any other instruction counts as touching its first byte.
size_t bytes_moved(const uint8_t* code) {
  // `prefix` is as VEX numbers them: none, 66, F3, F2.
  size_t width = 16, prefix = 0;
  if (code[0] == 0x62) {  // EVEX
    if ((code[1] & 7) != 1 || (code[3] & 7)) return 1;
    prefix = code[2] & 3, width <<= code[3] >> 5 & 3, code += 4;
  } else if (code[0] == 0xC4 || code[0] == 0xC5) {  // VEX, in three bytes or two
    if (code[0] == 0xC4 && (*++code & 31) != 1) return 1;
    prefix = code[1] & 3, width <<= code[1] >> 2 & 1, code += 2;
  } else {
    if (*code == 0x66 || *code == 0xF3) prefix = *code++ == 0x66 ? 1 : 2;
    if (*code >> 4 == 4) code++;  // REX
    if (*code++ != 0x0F) return 1;
  }
  bool moves_floats = prefix < 2 && (*code == 0x10 || *code == 0x11 || *code == 0x28 || *code == 0x29);
  bool moves_integers = prefix && (*code == 0x6F || *code == 0x7F);
  return moves_floats || moves_integers ? width : 1;
}

greg_t* registers(void* context) { return static_cast<ucontext_t*>(context)->uc_mcontext.gregs; }

}  // namespace

Access faulting_access(const void* address, void* context) {
  auto* code = reinterpret_cast<const uint8_t*>(registers(context)[REG_RIP]);
  // A move that began on the page before faults at this one's first byte, and covers less of it.
  bool may_straddle = uintptr_t(address) % 4096 == 0 && block_at(static_cast<const char*>(address) - 1) == block_at(address);
  size_t size = !block_at(address) || may_straddle ? 1 : bytes_moved(code);
  return {address, size, bool(registers(context)[REG_ERR] & FAULT_IS_WRITE)};
}

bool set_single_step(void* context, bool is_on) {
  greg_t& flags = registers(context)[REG_EFL];
  flags = is_on ? flags | TRAP_FLAG : flags & ~TRAP_FLAG;
  return true;
}
#else
// With no word of a write, only the copies that write the memory are guarded.
Access faulting_access(const void* address, void*) { return {address, 1, false}; }
bool set_single_step(void*, bool) { return false; }
#endif

}  // namespace card
