/* Uses all of the public header, in strict C, with nothing injected. */
#include "cupti_otel.h"

int main(void) {
  const uint8_t trace_id[16] = {1}, span_id[8] = {1};
  cupti_otel_set_span(trace_id, span_id, 1);
  cupti_otel_pause();
  cupti_otel_resume();
  cupti_otel_clear_span();
  return cupti_otel() != NULL;
}
