/* The hooks' entry points on aarch64. `hooks.c` says what they must do.
 *
 * Under Arm's branch target identification, an indirect call must land on `bti c`, which older assemblers know only as
 * `hint 34`. An indirect jump may land there only through x16 or x17, so `dlsym` is passed on through x16. */

#define FIRST_GLIBC "GLIBC_2.17"

__asm__(".pushsection .text\n"
        ".balign 4\n"
        ".globl dlsym\n"
        ".type dlsym, @function\n"
        "dlsym:\n"
        "  .cfi_startproc\n"
        "  hint 34\n"
        "  stp x29, x30, [sp, -48]!\n"
        "  .cfi_def_cfa_offset 48\n"
        "  .cfi_offset x29, -48\n"
        "  .cfi_offset x30, -40\n"
        "  mov x29, sp\n"
        "  stp x0, x1, [sp, 16]\n"
        "  mov x2, x30\n"
        "  add x3, sp, 32\n"
        "  bl look_up\n"
        "  tbz w0, 0, 1f\n"
        "  ldr x0, [sp, 32]\n"
        "  .cfi_remember_state\n"
        "  ldp x29, x30, [sp], 48\n"
        "  .cfi_def_cfa_offset 0\n"
        "  .cfi_restore x29\n"
        "  .cfi_restore x30\n"
        "  ret\n"
        "  .cfi_restore_state\n"
        "1:bl next_dlsym\n"
        "  mov x16, x0\n"
        "  ldp x0, x1, [sp, 16]\n"
        "  ldp x29, x30, [sp], 48\n"
        "  .cfi_def_cfa_offset 0\n"
        "  .cfi_restore x29\n"
        "  .cfi_restore x30\n"
        "  br x16\n"
        "  .cfi_endproc\n"
        ".size dlsym, . - dlsym\n"
        ".popsection");

#define STUB(hook)                 \
  "  hint 34\n"                    \
  "  adrp x9, " hook "\n"          \
  "  add x9, x9, :lo12:" hook "\n" \
  "  b gather\n"

#define REGISTER_WORDS 8

/* The array lies above the frame record, and the other arguments above the array. */
#define GATHER                    \
  "  stp x29, x30, [sp, -144]!\n" \
  "  .cfi_def_cfa_offset 144\n"   \
  "  .cfi_offset x29, -144\n"     \
  "  .cfi_offset x30, -136\n"     \
  "  mov x29, sp\n"               \
  "  stp x0, x1, [sp, 16]\n"      \
  "  stp x2, x3, [sp, 32]\n"      \
  "  stp x4, x5, [sp, 48]\n"      \
  "  stp x6, x7, [sp, 64]\n"      \
  "  mov x0, x9\n"                \
  "  add x1, sp, 16\n"            \
  "  add x2, sp, 144\n"           \
  "  bl take_call\n"              \
  "  ldp x29, x30, [sp], 144\n"   \
  "  .cfi_def_cfa_offset 0\n"     \
  "  .cfi_restore x29\n"          \
  "  .cfi_restore x30\n"          \
  "  ret\n"
