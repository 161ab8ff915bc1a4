/* Which op captured each node of a graph. A replay reports the nodes of the executable graph, which are clones. */
#include "probe.h"
#include "recent.h"

struct node {
    uint64_t id;
    uint64_t capture_op;
};

static struct recent nodes = RECENT_TABLE(1 << 17, struct node);

static uint64_t id_of(void *node) {
    uint64_t id = 0;
    return node && nvidia.cuptiGetGraphNodeId(node, &id) == RESULT_SUCCESS ? id : 0;
}

static void remember(void *node, uint64_t capture_op) {
    uint64_t id = capture_op ? id_of(node) : 0;
    if (id) remember_recent(&nodes, &(struct node){id, capture_op});
}

void note_captured_node(void *node) { remember(node, optap_record_capture()); }

void note_cloned_node(void *node, void *original) { remember(node, capture_op_of(id_of(original))); }

uint64_t capture_op_of(uint64_t node_id) {
    struct node node = {node_id, 0};
    recall_recent(&nodes, &node);
    return node.capture_op;
}

void forget_graphs(void) { forget_recent(&nodes); }
