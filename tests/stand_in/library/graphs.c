/* Looking into graphs and changing them. */
#include "internal.h"

enum { KERNEL_NODE = 0, MEMCPY_NODE = 1, MEMSET_NODE = 2, CONDITIONAL_NODE = 13, MEMORY_IS_UNIFIED = 4 };

void stand_in_make_conditional(Graph *graph) { graph->is_conditional = true; }

/* A node's handle is the address of its work, plus one if it is conditional. */
int cuGraphGetNodes(Graph *graph, uintptr_t *nodes, size_t *count) {
  if (!nodes) *count = graph->node_count;
  for (size_t node = 0; nodes && node < *count; node++)
    nodes[node] = WORD(&graph->nodes[node]) + (graph->is_conditional && node + 1 == graph->node_count);
  return 0;
}

int cuGraphNodeGetType(uintptr_t node, int *type) {
  if (node % 2) return *type = CONDITIONAL_NODE, 0;
  int kind = ((const Work *)node)->kind;
  return *type = kind == KERNEL ? KERNEL_NODE : kind == MEMSET ? MEMSET_NODE : MEMCPY_NODE, 0;
}

/* These three fill in only the words of the driver's structs that cupti-otel reads. */
int cuGraphKernelNodeGetParams_v2(const Work *node, uint64_t *words) {
  return node->kind == KERNEL ? words[0] = WORD(node->kernel), 0 : INVALID_VALUE;
}

int cuGraphMemcpyNodeGetParams(const Work *node, uint64_t *words) {
  if (node->kind == KERNEL || node->kind == MEMSET) return INVALID_VALUE;
  words[4] = words[15] = MEMORY_IS_UNIFIED, words[6] = WORD(node->from), words[17] = WORD(node->to);
  words[22] = node->bytes, words[23] = words[24] = 1;
  return 0;
}

int cuGraphMemsetNodeGetParams(const Work *node, uint64_t *words) {
  if (node->kind != MEMSET) return INVALID_VALUE;
  words[2] = PAIR(node->value, 1), words[3] = node->bytes, words[4] = 1;
  return 0;
}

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
