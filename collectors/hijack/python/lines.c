/* Finds an instruction's line in a code object's line table. The table may be garbage, if its code was being freed. */
#include "sampler.h"

/* Pairs of steps, in bytes and in lines. In 3.9 a line begins after its bytes, and in 3.10 before them. */
static int line_in_pairs(int minor, const uint8_t *table, size_t length, int line, int byte_offset) {
    int64_t end = 0;
    for (size_t i = 0; i + 1 < length; i += 2) {
        int step = (int8_t)table[i + 1];
        end += table[i];
        if (minor == 9 && end > byte_offset) break;
        if (minor == 9 || step != -128) line += step;
        if (end > byte_offset) break;
    }
    return line;
}

static int signed_varint(const uint8_t *byte, const uint8_t *end) {
    uint32_t value = 0;
    for (int shift = 0; byte < end && shift < 30; shift += 6) {
        value |= (uint32_t)(*byte & 63) << shift;
        if (!(*byte++ & 64)) break;
    }
    return value & 1 ? -(int)(value >> 1) : (int)(value >> 1);
}

/* Only an entry's first byte has its top bit set. That byte holds a form and a count of instructions. */
static int line_in_locations(const uint8_t *table, size_t length, int first_line, int byte_offset) {
    int64_t end = 0, line = first_line;
    for (size_t i = 0; i < length && end <= byte_offset; i++) {
        if (!(table[i] & 128)) continue;
        int form = table[i] >> 3 & 15;
        if (form == 11 || form == 12) line += form - 10;
        if (form == 13 || form == 14) line += signed_varint(table + i + 1, table + length);
        end += 2 * ((table[i] & 7) + 1);
    }
    return (int)line;
}

/* An instruction with no line gets that of the one before it. */
int optap_line_at(int minor, const uint8_t *table, size_t length, int first_line, int byte_offset) {
    if (byte_offset < 0) return first_line;
    int line = minor < 11 ? line_in_pairs(minor, table, length, first_line, byte_offset)
                          : line_in_locations(table, length, first_line, byte_offset);
    return line > 0 ? line : first_line;
}
