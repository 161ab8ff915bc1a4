/* Turns the SDK's records into rows, joined to the host calls that caused them. */
#include "../clock.h"
#include "sdk.h"

#define MAX_AGENTS 512
#define OPEN_TICKETS (1u << 16) /* a task this many behind the newest has lost its op, but is still recorded */
#define UNWANTED UINT64_MAX      /* the ticket of a task launched in a pause */

static struct ticket {
    uint64_t number;
    uint32_t generation;
    struct hip_cause cause;
} tickets[OPEN_TICKETS];
static uint64_t issued;

static struct sdk_agent agents[MAX_AGENTS];
static size_t agent_count;

int hip_note_agents(uint32_t version, const struct sdk_agent **list, size_t count, void *data) {
    for (agent_count = 0; agent_count < count && agent_count < MAX_AGENTS; agent_count++)
        agents[agent_count] = *list[agent_count];
    return 0;
}

/* Agents include CPUs and the GPUs that are hidden from HIP, so their order says nothing. */
static optap_device device_of(uint64_t agent, optap_device otherwise) {
    for (size_t i = 0; i < agent_count; i++)
        if (agents[i].id == agent) return hip_device_at(agents[i].pci_domain, agents[i].pci_location, otherwise);
    return otherwise;
}

uint64_t hip_issue_ticket(void) {
    struct ticket ticket = {.generation = optap_generation(), .cause = hip_claim_work()};
    if (!ticket.cause.origin.call && !optap_recording()) return UNWANTED;
    optap_await(1);
    HOLD(tables_lock);
    ticket.number = ++issued;
    tickets[ticket.number % OPEN_TICKETS] = ticket;
    return ticket.number;
}

static struct ticket ticket_in_place_of(uint64_t number) {
    HOLD(tables_lock);
    return tickets[number % OPEN_TICKETS];
}

/* False for a task from before this session, or from a pause. */
static bool redeem(uint64_t number, struct hip_cause *cause) {
    if (number == UNWANTED) return false;
    struct ticket ticket = ticket_in_place_of(number);
    bool known = number && ticket.number == number;
    *cause = known ? ticket.cause : HIP_UNKNOWN_CAUSE;
    if (known && ticket.generation != optap_generation()) return false;
    if (number) optap_await(-1);
    return true;
}

/* The SDK delivers one buffer at a time, so what follows needs no lock. */
static struct optap_clock sdk_clock;

/* The SDK's clock is CLOCK_BOOTTIME, which gains on ours whenever the machine sleeps. */
static void read_clock(void) {
    for (int attempt = 0; attempt < 3; attempt++) {
        uint64_t sdk_ns;
        int64_t before_ns = optap_now();
        if (OPTAP_CALL_ORIGINAL(rocprofiler_get_timestamp, (uint64_t *), &sdk_ns) != 0) return;
        optap_clock_observe(&sdk_clock, before_ns, sdk_ns, optap_now());
    }
}

static struct hip_times times_of(const struct sdk_span *span) {
    return (struct hip_times){span->start_ns ? optap_clock_to_host(&sdk_clock, span->start_ns) : 0,
                              (int64_t)(span->end_ns - span->start_ns), OPTAP_TIMING_DEVICE};
}

static void read_dispatch(const struct sdk_dispatch *dispatch) {
    struct hip_cause cause;
    if (!redeem(dispatch->span.ticket, &cause)) return;
    cause.device = device_of(dispatch->agent, cause.device);
    if (cause.is_transfer) { /* HIP makes fills, and some copies, with kernels of its own */
        hip_record_transfer(&cause, times_of(&dispatch->span));
    } else {
        hip_record_kernel(&cause, times_of(&dispatch->span), hip_name_of_sdk_kernel(dispatch->kernel),
                          hip_blocks_for(dispatch->work_items, dispatch->block), dispatch->block);
    }
}

static void read_copy(const struct sdk_copy *copy) {
    static const uint8_t directions[] = {OPTAP_DIRECTION_UNKNOWN, OPTAP_DIRECTION_HOST_TO_HOST,
                                         OPTAP_DIRECTION_HOST_TO_DEVICE, OPTAP_DIRECTION_DEVICE_TO_HOST,
                                         OPTAP_DIRECTION_DEVICE_TO_DEVICE};
    struct hip_cause cause;
    if (!redeem(copy->span.ticket, &cause)) return;
    cause.bytes = (int64_t)copy->bytes; /* a large copy from pageable memory is reported in several parts */
    cause.direction = directions[copy->span.operation < sizeof directions ? copy->span.operation : 0];
    if (cause.direction == OPTAP_DIRECTION_DEVICE_TO_DEVICE && copy->source_agent != copy->destination_agent)
        cause.direction = OPTAP_DIRECTION_PEER_TO_PEER;
    if (cause.device == HIP_UNKNOWN_DEVICE) {
        bool inward = cause.direction == OPTAP_DIRECTION_HOST_TO_DEVICE;
        cause.device = device_of(inward ? copy->destination_agent : copy->source_agent, cause.device);
    }
    hip_record_transfer(&cause, times_of(&copy->span));
}

static void count_dropped(uint64_t since_start) {
    static uint64_t counted;
    if (since_start <= counted) return;
    optap_drop_awaited(since_start - counted);
    counted = since_start;
}

void hip_read_records(uint64_t context, uint64_t buffer, struct sdk_header **headers, size_t count, void *data,
                      uint64_t dropped) {
    read_clock();
    count_dropped(dropped);
    for (size_t i = 0; i < count; i++) {
        if (headers[i]->category != SDK_CATEGORY_TRACING) continue;
        if (headers[i]->kind == SDK_BUFFER_DISPATCH) read_dispatch(headers[i]->record);
        if (headers[i]->kind == SDK_BUFFER_COPY) read_copy(headers[i]->record);
    }
}
