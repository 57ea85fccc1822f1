/* The hooks' entry points on x86-64. `hooks.c` says what they must do. */

#define FIRST_GLIBC "GLIBC_2.2.5"

__asm__(".pushsection .text\n"
        ".globl dlsym\n"
        ".type dlsym, @function\n"
        "dlsym:\n"
        "  .cfi_startproc\n"
        "  endbr64\n"
        "  sub $24, %rsp\n"
        "  .cfi_adjust_cfa_offset 24\n"
        "  mov %rdi, 8(%rsp)\n"
        "  mov %rsi, 16(%rsp)\n"
        "  mov 24(%rsp), %rdx\n"
        "  mov %rsp, %rcx\n"
        "  call look_up\n"
        "  test %al, %al\n"
        "  jz 1f\n"
        "  mov (%rsp), %rax\n"
        "  add $24, %rsp\n"
        "  .cfi_adjust_cfa_offset -24\n"
        "  ret\n"
        "  .cfi_adjust_cfa_offset 24\n"
        "1:call next_dlsym\n"
        "  mov 8(%rsp), %rdi\n"
        "  mov 16(%rsp), %rsi\n"
        "  add $24, %rsp\n"
        "  .cfi_adjust_cfa_offset -24\n"
        "  jmp *%rax\n"
        "  .cfi_endproc\n"
        ".size dlsym, . - dlsym\n"
        ".popsection");

#define STUB(hook)               \
  "  endbr64\n"                  \
  "  lea " hook "(%rip), %r11\n" \
  "  jmp gather\n"

#define REGISTER_WORDS 6

/* The other arguments lie above the return address. */
#define GATHER                                    \
  "  sub $80, %rsp\n"                             \
  "  .cfi_adjust_cfa_offset 80\n"                 \
  "  .irp register, r9, r8, rcx, rdx, rsi, rdi\n" \
  "    push %\\register\n"                        \
  "    .cfi_adjust_cfa_offset 8\n"                \
  "  .endr\n"                                     \
  "  mov %r11, %rdi\n"                            \
  "  mov %rsp, %rsi\n"                            \
  "  lea 136(%rsp), %rdx\n"                       \
  "  sub $8, %rsp\n"                              \
  "  .cfi_adjust_cfa_offset 8\n"                  \
  "  call take_call\n"                            \
  "  add $136, %rsp\n"                            \
  "  .cfi_adjust_cfa_offset -136\n"               \
  "  ret\n"
