/* What an OpenTelemetry SDK exports under the thread-context proposal. */

/* So that the variable is not the first of its module's thread-locals. */
_Thread_local char thread_context_neighbour[40] = {1};
_Thread_local const void *otel_thread_ctx_v1;

void publish_thread_context(const void *record) { otel_thread_ctx_v1 = record; }
