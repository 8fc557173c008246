// Stacks that can be switched between, telling AddressSanitizer when it is there.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>
#include <cstdint>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#ifdef __x86_64__
// swapcontext makes a system call each time, which would be most of a kernel's run time.
extern "C" void fastdet_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .hidden fastdet_switch_stack
  .globl fastdet_switch_stack
fastdet_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#endif

namespace emulator {

// A fiber that is never started stands for the stack of whoever switches away from it.
class Fiber {
 public:
  // `entry` must call `arrived` first, and never return.
  void start(void (*entry)()) {
    if (!stack_) allocate();
#ifdef __SANITIZE_ADDRESS__
    // A finished thread leaves its last frames behind.
    if (resume_at_) __asan_unpoison_memory_region(resume_at_, stack_ + bytes_ - static_cast<char*>(resume_at_));
#endif
#ifdef __x86_64__
    auto** top = reinterpret_cast<void**>(stack_ + bytes_);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    resume_at_ = top - 8;  // below the six saved registers
#else
    getcontext(&context_);
    context_.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = bytes_};
    makecontext(&context_, entry, 0);
#endif
  }

  void switch_to(Fiber& next) {
    previous_ = this;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(nullptr, next.stack_, next.bytes_);
#endif
#ifdef __x86_64__
    fastdet_switch_stack(&resume_at_, next.resume_at_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrived();
  }

  static void arrived() {
#ifdef __SANITIZE_ADDRESS__
    const void* bottom = nullptr;
    __sanitizer_finish_switch_fiber(nullptr, &bottom, &previous_->bytes_);
    previous_->stack_ = static_cast<char*>(const_cast<void*>(bottom));
#endif
  }

 private:
  void allocate() {
    constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;
    void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory, kGuardBytes, PROT_NONE);
    stack_ = static_cast<char*>(memory) + kGuardBytes;
    bytes_ = kStackBytes - allocated_++ % 64 * 192;  // staggered, or all the stacks would share a few cache sets
  }

  static inline Fiber* previous_ = nullptr;
  static inline size_t allocated_ = 0;
  char* stack_ = nullptr;
  size_t bytes_ = 0;
  void* resume_at_ = nullptr;
#ifndef __x86_64__
  ucontext_t context_;
#endif
};

}  // namespace emulator
