/* Reads a thread's Python stack while the thread runs on, so anything read may be stale, and all of it is checked.
 *
 * A site is an instruction of a code object. It is sent once, with its file, function and line, and then by number. */
#include <stdlib.h>
#include <string.h>

#include "sampler.h"

#define ATTEMPTS 4
#define READINGS_OF_NEW_END 3
#define GENERATOR_ATTEMPTS 16
#define DEEPEST 20000 /* beyond it, the outer end is not looked for */
#define PAGE 4096
#define STRUCT_BYTES 256
#define MOST_CHARACTERS 1024
#define MOST_TABLE_BYTES (4 << 20)
#define SITE_SETS 8192
#define SITE_WAYS 8

#define OWNED_BY_THREAD 0
#define FIRST_OWNER_WITHOUT_CODE 3
#define RESUMABLE 0x2a0 /* CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR */

struct frame {
    uint64_t code;
    int32_t byte_offset;
};

struct site {
    uint64_t code, header_hash, contents_hash;
    uint32_t key, number;
    int32_t byte_offset;
    bool is_resumable;
    int64_t first_seen_ns, header_read_ns, contents_read_ns;
};

struct text {
    uint32_t width, bytes;
    char characters[4 * MOST_CHARACTERS];
};

struct stack_reader {
    struct buffer *records;
    int64_t now_ns;
    uint32_t sites_made;
    uint64_t window_start, window_end; /* what `window` holds of the thread's frames */
    char window[PAGE + STRUCT_BYTES];
    struct frame frames[DEEPEST];
    struct site sites[SITE_SETS][SITE_WAYS];
    uint8_t table[MOST_TABLE_BYTES];
};

struct stack_reader *new_stack_reader(struct buffer *records) {
    struct stack_reader *reader = calloc(1, sizeof *reader);
    if (reader) reader->records = records;
    return reader;
}

/* ---- Sites ---- */

static bool read_text(const struct process *process, uint64_t address, struct text *text) {
    const struct layout *layout = &process->layout;
    char header[STRUCT_BYTES];
    if (!read_memory(process, address, header, (size_t)layout->object_size + 20)) return false;
    uint64_t length = word_at(header, layout->object_size);
    uint32_t state = (uint32_t)int_at(header, layout->object_size + 16) >> layout->text_kind_bit;
    bool is_compact = state & 8, is_ascii = state & 16;
    text->width = state & 7;
    if (text->width != 1 && text->width != 2 && text->width != 4) return false;
    text->bytes = text->width * (uint32_t)(length < MOST_CHARACTERS ? length : MOST_CHARACTERS);
    address += (uint64_t)(is_compact && is_ascii ? layout->ascii_size : layout->text_size);
    return read_memory(process, is_compact ? address : read_word(process, address), text->characters, text->bytes);
}

static uint64_t hash_text(uint64_t hash, const struct text *text) {
    for (uint32_t i = 0; i < text->bytes; i++) hash = (hash ^ (uint8_t)text->characters[i]) * 0x100000001b3u;
    return optap_hash_step(hash, text->bytes);
}

static bool is_code_type(struct process *process, uint64_t type) {
    if (!process->code_type) {
        char name[5];
        uint64_t name_address = read_word(process, type + (uint64_t)process->layout.object_size + 8);
        if (read_memory(process, name_address, name, sizeof name) && !memcmp(name, "code", sizeof name))
            process->code_type = type;
    }
    return type && type == process->code_type;
}

/* Reads the names and the line, and sends them as a new site unless `site` already means the same. */
static bool read_contents(struct stack_reader *reader, struct process *process, const char *code, struct frame frame,
                          bool is_known, struct site *site) {
    const struct layout *layout = &process->layout;
    struct text file, name;
    uint64_t table = word_at(code, layout->code_lines) + (uint64_t)layout->object_size;
    uint64_t length = read_word(process, table);
    if (length > MOST_TABLE_BYTES || !read_memory(process, table + 16, reader->table, length) ||
        !read_text(process, word_at(code, layout->code_file), &file) ||
        !read_text(process, word_at(code, layout->code_name), &name))
        return false;
    int line = optap_line_at(layout->minor, reader->table, length, int_at(code, layout->code_first_line), frame.byte_offset);
    uint64_t hash = hash_text(hash_text((uint64_t)line, &file), &name);
    if (!is_known || hash != site->contents_hash) {
        /* Code that was freed meanwhile may have left its names to other objects. */
        char again[STRUCT_BYTES];
        size_t names = (size_t)layout->code_file, end = (size_t)layout->code_lines + 8;
        if (!read_memory(process, frame.code, again, end) || memcmp(again + names, code + names, end - names) ||
            (layout->object_size == 16 && (uint32_t)int_at(again, 0) == 0))
            return false;
        if (++reader->sites_made == LEFT_OUT) reader->sites_made++;
        struct site_record record = {
            SITE, (uint32_t)sizeof record + file.bytes + name.bytes, reader->sites_made, site->number,
            line, (uint16_t)file.width, (uint16_t)name.width, file.bytes};
        if (!reserve(reader->records, record.size)) return false;
        append(reader->records, &record, sizeof record);
        append(reader->records, file.characters, file.bytes);
        append(reader->records, name.characters, name.bytes);
        *site = (struct site){.code = frame.code, .contents_hash = hash, .key = process->key, .number = record.site,
                              .byte_offset = frame.byte_offset, .first_seen_ns = reader->now_ns};
    }
    site->is_resumable = int_at(code, layout->code_flags) & RESUMABLE;
    site->contents_read_ns = reader->now_ns;
    return true;
}

/* Other code may take a freed code object's address, and even those of its names. So a site is read again whenever it
 * has aged by a sixteenth, and its code's header at least every 200 ms: code that comes and goes, at every sample. */
static const struct site *find_site(struct stack_reader *reader, struct process *process, struct frame frame) {
    uint64_t place = optap_hash_step(frame.code, (uint64_t)process->key << 32 | (uint32_t)frame.byte_offset);
    struct site *set = reader->sites[place % SITE_SETS], *site = set;
    bool is_known = false;
    for (struct site *each = set; each < set + SITE_WAYS && !is_known; each++) {
        is_known = each->code == frame.code && each->key == process->key && each->byte_offset == frame.byte_offset;
        if (is_known || each->header_read_ns < site->header_read_ns) site = each;
    }
    int64_t now_ns = reader->now_ns, trust_ns = (site->contents_read_ns - site->first_seen_ns) / 16;
    bool is_trusted = is_known && now_ns - site->contents_read_ns <= trust_ns;
    if (is_trusted && now_ns - site->header_read_ns < 200 * MS) return site;

    const struct layout *layout = &process->layout;
    char code[STRUCT_BYTES];
    if (!read_memory(process, frame.code, code, (size_t)layout->code_lines + 8) ||
        !is_code_type(process, word_at(code, layout->object_size - 8)) || frame.byte_offset < -2 ||
        (layout->code_bytecode >= 0 && frame.byte_offset > 2 * (int64_t)int_at(code, layout->object_size)))
        return NULL;
    uint64_t hash = optap_hash_step(word_at(code, layout->code_file), (uint64_t)int_at(code, layout->code_first_line));
    hash = optap_hash_step(optap_hash_step(hash, word_at(code, layout->code_name)), word_at(code, layout->code_lines));
    if (!(is_trusted && hash == site->header_hash) && !read_contents(reader, process, code, frame, is_known, site))
        return NULL;
    site->header_hash = hash;
    site->header_read_ns = now_ns;
    return site;
}

/* ---- Frames ---- */

static size_t frame_bytes(const struct layout *layout) {
    return (size_t)(layout->frame_owner < 0 ? layout->frame_instruction + 4 : layout->frame_owner + 1);
}

/* From 3.11 a thread's frames lie in pages of their own, callers first, so that one read serves many. */
static const char *read_frame(struct stack_reader *reader, const struct process *process, uint64_t address, char *room) {
    const struct layout *layout = &process->layout;
    size_t bytes = frame_bytes(layout);
    if (address >= reader->window_start && address < reader->window_end && bytes <= reader->window_end - address)
        return reader->window + (address - reader->window_start);
    if (address % 8 || !read_memory(process, address, room, bytes)) return NULL;
    uint64_t page = address / PAGE * PAGE, caller = word_at(room, layout->frame_caller);
    if (layout->frame_owner >= 0 && room[layout->frame_owner] == OWNED_BY_THREAD && caller) {
        reader->window_start = reader->window_end = page;
        if (read_memory(process, page, reader->window, address - page)) reader->window_end = address;
    }
    return room;
}

static struct frame decode_frame(const struct process *process, const char *frame) {
    const struct layout *layout = &process->layout;
    uint64_t code = word_at(frame, layout->frame_code) & ~(uint64_t)3; /* 3.14 tags its references */
    if (layout->code_bytecode < 0)
        return (struct frame){code, (int32_t)((int64_t)int_at(frame, layout->frame_instruction) * (layout->minor - 8))};
    uint64_t bytecode = code + (uint64_t)layout->code_bytecode;
    int32_t copy = layout->frame_copy < 0 ? 0 : int_at(frame, layout->frame_copy);
    if (copy) {
        uint64_t copies = read_word(process, code + (uint64_t)layout->code_copies); /* a count, and then pointers */
        bytecode = read_word(process, copies + 8 * (1 + (uint64_t)copy));
    }
    int64_t offset = (int64_t)(word_at(frame, layout->frame_instruction) - bytecode);
    return (struct frame){code, offset == (int32_t)offset ? (int32_t)offset : INT32_MIN};
}

/* A generator that has just yielded has no caller, but a busy one soon has it again. */
static uint64_t wait_for_caller(struct stack_reader *reader, struct process *process, uint64_t address, struct frame frame) {
    const struct site *site = find_site(reader, process, frame);
    uint64_t caller = 0;
    for (int i = 0; site && site->is_resumable && !caller && i < GENERATOR_ATTEMPTS; i++)
        caller = read_word(process, address + (uint64_t)process->layout.frame_caller);
    return caller;
}

static bool read_top(const struct process *process, uint64_t thread_state, uint64_t *frame) {
    const struct layout *layout = &process->layout;
    uint64_t holder = thread_state;
    if (layout->thread_cframe >= 0) holder = read_word(process, thread_state + (uint64_t)layout->thread_cframe);
    return read_memory(process, holder + (uint64_t)layout->thread_frame, frame, sizeof *frame);
}

bool has_frames(const struct process *process, uint64_t thread_state) {
    uint64_t frame;
    return read_top(process, thread_state, &frame) && frame;
}

/* Before 3.11 a frame is an object, and a freed one has no references. From 3.12 a frame with no code comes first. */
static bool can_be_outermost(const struct layout *layout, const char *frame) {
    return layout->minor < 11 ? word_at(frame, 0) != 0 : layout->minor == 11;
}

/* Returns how many, or -1. */
static int read_frames(struct stack_reader *reader, struct process *process, uint64_t thread_state, uint64_t *outermost) {
    const struct layout *layout = &process->layout;
    uint64_t address, landmark = 0;
    if (!read_top(process, thread_state, &address)) return -1;
    reader->window_start = reader->window_end = 0;
    *outermost = 0;
    int depth = 0;
    for (int steps = 1; address && depth < DEEPEST; steps++) {
        char room[STRUCT_BYTES];
        const char *frame = address == landmark ? NULL : read_frame(reader, process, address, room);
        if (!frame) return -1;
        if (!(steps & (steps - 1))) landmark = address; /* stale links can form a loop */
        uint64_t caller = word_at(frame, layout->frame_caller);
        if (layout->frame_owner < 0 || frame[layout->frame_owner] < FIRST_OWNER_WITHOUT_CODE) {
            reader->frames[depth++] = decode_frame(process, frame);
            if (!caller) caller = wait_for_caller(reader, process, address, reader->frames[depth - 1]);
            if (!caller && !can_be_outermost(layout, frame)) return -1;
        }
        if (!caller) *outermost = address;
        address = caller;
    }
    return depth;
}

static bool find_sites(struct stack_reader *reader, struct process *process, int depth, struct stack *stack, bool *has_root) {
    stack->hash = stack->depth = 0;
    *has_root = true;
    for (int i = 0; i < depth; i++) {
        if (i == INNER_FRAMES && depth > MOST_FRAMES) {
            stack->sites[stack->depth++] = LEFT_OUT;
            if (depth == DEEPEST) break;
            i = depth - OUTER_FRAMES;
        }
        const struct site *site = find_site(reader, process, reader->frames[i]);
        if (!site) return false;
        stack->sites[stack->depth++] = site->number;
        stack->hash = optap_hash_step(stack->hash, site->contents_hash);
        *has_root = !site->is_resumable || i < depth - 1;
    }
    return depth >= 0;
}

bool read_stack(struct stack_reader *reader, struct process *process, uint64_t thread_state, const struct stack *last,
                struct stack *stack) {
    reader->now_ns = optap_now();
    int rootless = 0, agreeing = 0;
    uint64_t end = 0;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        bool has_root;
        int depth = read_frames(reader, process, thread_state, &stack->outermost);
        if (!find_sites(reader, process, depth, stack, &has_root)) continue;
        /* A caller that was overwritten meanwhile can look like the end, so a new end must be seen again and again. */
        agreeing = stack->outermost == end ? agreeing + 1 : 1;
        end = stack->outermost;
        bool is_confirmed = end == last->outermost || agreeing == READINGS_OF_NEW_END;
        /* A stack that ends at a generator was cut short, unless native code drives that generator. */
        bool is_moving = last->depth && process->gil.locked && process->gil.holder == thread_state;
        if (has_root ? is_confirmed : ++rootless == ATTEMPTS && !is_moving) return true;
    }
    return false;
}
