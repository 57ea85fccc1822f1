/* A client of NVTX's injection protocol. Each library that includes NVTX's headers has one `Nvtx` of its own. */
#pragma once

#include <stdint.h>
#include <wchar.h>

enum { NARROW = 1, WIDE = 2, REGISTERED = 3 };

typedef struct {
  uint16_t version, size;
  uint32_t category, color_type, color, payload_type, reserved;
  uint64_t payload;
  int32_t message_type;
  const void *message;
} Attributes;

#define MESSAGE(type, text) (&(Attributes){3, sizeof(Attributes), .message_type = type, .message = text})

typedef struct {
  uint64_t (*start_ex)(const Attributes *), (*start_a)(const char *), (*start_w)(const wchar_t *);
  void (*end)(uint64_t);
  int (*push_ex)(const Attributes *), (*push_a)(const char *), (*push_w)(const wchar_t *), (*pop)(void);
  uint64_t (*domain_start)(void *, const Attributes *);
  void (*domain_end)(void *, uint64_t);
  int (*domain_push)(void *, const Attributes *), (*domain_pop)(void *);
  void *(*register_a)(void *, const char *), *(*register_w)(void *, const wchar_t *);
  void *(*create_domain_a)(const char *), *(*create_domain_w)(const wchar_t *);
} Nvtx;

/* Functions that no tool provides do nothing. */
Nvtx load_nvtx(void);
