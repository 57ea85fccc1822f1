/* Looking into graphs and changing them. */
#include "internal.h"

enum { KERNEL_NODE = 0, CONDITIONAL_NODE = 13 };

void stand_in_make_conditional(Graph *graph) { graph->is_conditional = true; }

/* A node's handle is its type, plus one. */
int cuGraphGetNodes(Graph *graph, uintptr_t *nodes, size_t *count) {
  if (!nodes) *count = graph->node_count;
  for (size_t node = 0; nodes && node < *count; node++)
    nodes[node] = 1 + (graph->is_conditional && node + 1 == graph->node_count ? CONDITIONAL_NODE : KERNEL_NODE);
  return 0;
}

int cuGraphNodeGetType(uintptr_t node, int *type) { return *type = node - 1, 0; }

int cuGraphChildGraphNodeGetGraph(void) { misuse("that node holds no graph"); }

int cuGraphExecGetFlags(Graph *executable, uint64_t *flags) {
  return executable ? *flags = executable->flags, 0 : INVALID_VALUE;
}

int cuGraphExecUpdate_v2(Graph *executable, Graph *graph, void *outcome) {
  return CALL(DRIVER, cuGraphExecUpdate_v2, (memcpy(executable->nodes, graph->nodes, sizeof graph->nodes), 0),
              WORD(executable), WORD(graph), WORD(outcome));
}

int cuGraphExecDestroy(Graph *executable) {
  return CALL(DRIVER, cuGraphExecDestroy, (free(executable), 0), WORD(executable));
}
