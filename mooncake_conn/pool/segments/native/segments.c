// Reads and writes one segment, as segment.py does. docs/format.md describes the bytes.

#include "kernel.h"

#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

// Without a mapping, one system call moves no more bytes than stay in the core's cache until they are hashed.
enum { FORMAT_VERSION = 1, READ_BYTES = 64 << 10, WRITE_BYTES = 128 << 10, MAX_WRITTEN_RUNS = 256 };

struct key {
    char magic[8];
    uint32_t version;
    uint32_t hash_bytes;
    uint8_t namespace[NAMESPACE_BYTES];
    uint8_t hash[MAX_HASH_BYTES];
};

struct header {
    struct key key;
    uint64_t payload_bytes;
    uint64_t nonce;
    uint8_t stamp[STAMP_BYTES - sizeof(uint64_t)];
};

struct trailer {
    uint64_t checksum;
    uint64_t nonce;
};

_Static_assert(sizeof(struct key) == KEY_BYTES && sizeof(struct header) == 128, "The format has no padding.");

// A position in a block's pieces.
struct cursor {
    const struct piece *next_piece;
    ssize_t row;
    size_t runs_left; // In the current piece, after the current run.
    ssize_t indices[MAX_AXES];
    uint8_t *run;
    uint8_t *address;
    size_t bytes_left; // In the current run.
};

static void start_cursor(struct cursor *cursor, const struct block *block) {
    cursor->next_piece = block->pieces;
    cursor->row = block->row;
    cursor->runs_left = 0;
    cursor->bytes_left = 0;
}

// There must be another run.
static void next_run(struct cursor *cursor) {
    const struct piece *piece;
    if (cursor->runs_left) {
        piece = cursor->next_piece - 1;
        int axis = piece->num_axes - 1;
        for (; ++cursor->indices[axis] == piece->shape[axis]; axis--) {
            cursor->indices[axis] = 0;
            cursor->run -= (piece->shape[axis] - 1) * piece->strides[axis];
        }
        cursor->run += piece->strides[axis];
    } else {
        do
            piece = cursor->next_piece++;
        while (!piece->num_runs);
        memset(cursor->indices, 0, piece->num_axes * sizeof *cursor->indices);
        cursor->run = piece->start + cursor->row * piece->row_stride;
        cursor->runs_left = piece->num_runs;
    }
    cursor->runs_left--;
    cursor->address = cursor->run;
    cursor->bytes_left = piece->run_bytes;
}

// Return the next adjacent bytes, and lower `length` to their number.
static uint8_t *take(struct cursor *cursor, size_t *length) {
    if (!cursor->bytes_left)
        next_run(cursor);
    *length = smaller(*length, cursor->bytes_left);
    cursor->bytes_left -= *length;
    cursor->address += *length;
    return cursor->address - *length;
}

static void scatter(struct cursor *cursor, struct hasher *hasher, const uint8_t *from, size_t length) {
    for (size_t done = 0, step; done < length; done += step) {
        step = length - done;
        uint8_t *to = take(cursor, &step);
        copy_and_hash(hasher, to, from + done, step);
    }
}

static void gather(struct cursor *cursor, struct hasher *hasher, uint8_t *to, size_t length) {
    for (size_t done = 0, step; done < length; done += step) {
        step = length - done;
        const uint8_t *from = take(cursor, &step);
        copy_and_hash(hasher, to + done, from, step);
    }
}

size_t slot_bytes(size_t payload_bytes) {
    size_t page = getpagesize();
    return (sizeof(struct header) + payload_bytes + sizeof(struct trailer) + page - 1) / page * page;
}

// Writers zero the padding, since the slot's last block may have been longer, and another tenant's.
static uint8_t zeros[64 << 10]; // The largest page.

static size_t padding_bytes(size_t payload_bytes) {
    size_t content_bytes = sizeof(struct header) + payload_bytes + sizeof(struct trailer);
    return smaller(slot_bytes(payload_bytes) - content_bytes, sizeof zeros);
}

static struct key key_of(const struct block *block) {
    struct key key = {{'M', 'C', 'K', 'V', 'B', 'L', 'C', 'K'}, FORMAT_VERSION, block->hash_bytes, {0}, {0}};
    memcpy(key.namespace, block->namespace, NAMESPACE_BYTES);
    memcpy(key.hash, block->hash, block->hash_bytes);
    return key;
}

static void start_checksum(struct hasher *hasher, const struct key *key, size_t payload_bytes) {
    hasher_start(hasher, payload_bytes, xxh3((const uint8_t *)key, sizeof *key, 0));
}

static char *append_hex(char *text, const uint8_t *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) {
        *text++ = "0123456789abcdef"[bytes[i] >> 4];
        *text++ = "0123456789abcdef"[bytes[i] & 15];
    }
    return text;
}

const char *block_name(const uint8_t *namespace, const uint8_t *hash, size_t hash_bytes, char name[BLOCK_NAME_BYTES]) {
    char *end = append_hex(stpcpy(name, "blocks/"), namespace, NAMESPACE_BYTES);
    *end++ = '.';
    *append_hex(end, hash, smaller(hash_bytes, MAX_HASH_BYTES)) = '\0';
    return name;
}

static bool read_exactly(int fd, const struct mapping *mapping, void *to, size_t length, size_t offset) {
    if (!mapping)
        return pread(fd, to, length, offset) == (ssize_t)length;
    memcpy(to, mapping->address + offset, length);
    return true;
}

static bool scatter_from_descriptor(int fd, struct cursor *cursor, struct hasher *hasher, size_t length) {
    // With malloc, each helper would get an arena, which keeps 64 MiB of the caller's address space.
    _Alignas(STRIPE_BYTES) uint8_t buffer[READ_BYTES];
    bool is_whole = true;
    for (size_t done = 0; is_whole && done < length; done += READ_BYTES) {
        size_t step = smaller(length - done, READ_BYTES);
        is_whole = read_exactly(fd, NULL, buffer, step, sizeof(struct header) + done);
        if (is_whole)
            scatter(cursor, hasher, buffer, step);
    }
    return is_whole;
}

static bool read_locked(int fd, const struct mapping *mapping, struct block *block, bool verify) {
    struct key key = key_of(block);
    struct header header;
    struct trailer trailer;
    if (!read_exactly(fd, mapping, &header, sizeof header, 0) ||
        !read_exactly(fd, mapping, &trailer, sizeof trailer, sizeof header + block->size))
        return false;
    if (memcmp(&header.key, &key, sizeof key) || header.payload_bytes != block->size || header.nonce != trailer.nonce)
        return false;

    struct hasher state;
    struct hasher *hasher = verify ? &state : NULL;
    if (hasher)
        start_checksum(hasher, &key, block->size);
    struct cursor cursor;
    start_cursor(&cursor, block);
    bool is_whole = true;
    if (mapping)
        scatter(&cursor, hasher, mapping->address + sizeof header, block->size);
    else
        is_whole = scatter_from_descriptor(fd, &cursor, hasher, block->size);
    fence_stores();
    block->is_corrupt = is_whole && hasher && hasher_finish(hasher) != trailer.checksum;
    return is_whole && !block->is_corrupt;
}

bool read_block(const struct directory *directory, struct block *block, bool verify, size_t max_mappings) {
    char name[BLOCK_NAME_BYTES];
    block_name(block->namespace, block->hash, block->hash_bytes, name);
    struct stat status;
    int fd = open_locked(directory, name, true, slot_bytes(block->size), &status);
    if (fd < 0)
        return false;
    struct mapping *mapping = acquire_mapping(fd, &status, max_mappings);
    bool is_intact = read_locked(fd, mapping, block, verify);
    release_mapping(mapping);
    close_locked(fd);
    return is_intact;
}

static void write_to_mapping(uint8_t *segment, const struct header *header, struct cursor *cursor,
                             struct hasher *hasher) {
    // The key comes after the nonce. Otherwise a kill here would leave the old block valid under the new key.
    memcpy(segment + KEY_BYTES, (const uint8_t *)header + KEY_BYTES, sizeof *header - KEY_BYTES);
    atomic_thread_fence(memory_order_release);
    memcpy(segment, &header->key, KEY_BYTES);
    gather(cursor, hasher, segment + sizeof *header, header->payload_bytes);
    struct trailer trailer = {hasher_finish(hasher), header->nonce};
    uint8_t *end = segment + sizeof *header + header->payload_bytes;
    copy_and_hash(NULL, end + sizeof trailer, zeros, padding_bytes(header->payload_bytes));
    fence_stores();
    memcpy(end, &trailer, sizeof trailer);
}

static bool write_to_descriptor(int fd, struct header *header, struct cursor *cursor, struct hasher *hasher) {
    struct iovec runs[MAX_WRITTEN_RUNS] = {{header, sizeof *header}};
    size_t end = sizeof *header + header->payload_bytes;
    size_t start = 0;
    size_t offset = sizeof *header;
    for (int first_run = 1; start < end; first_run = 0) {
        int num_runs = first_run;
        size_t stop = smaller(end, start + WRITE_BYTES);
        for (; offset < stop && num_runs < MAX_WRITTEN_RUNS; num_runs++) {
            size_t length = stop - offset;
            uint8_t *run = take(cursor, &length);
            runs[num_runs] = (struct iovec){run, length};
            offset += length;
        }
        if (pwritev(fd, runs, num_runs, start) != (ssize_t)(offset - start))
            return false;
        for (int i = first_run; i < num_runs; i++)
            hasher_add(hasher, runs[i].iov_base, runs[i].iov_len);
        start = offset;
    }
    struct trailer trailer = {hasher_finish(hasher), header->nonce};
    struct iovec last[] = {{&trailer, sizeof trailer}, {zeros, padding_bytes(header->payload_bytes)}};
    return pwritev(fd, last, 2, end) == (ssize_t)(last[0].iov_len + last[1].iov_len);
}

bool write_block(int fd, const struct stat *status, const struct block *block, const uint8_t *stamp,
                 size_t max_mappings) {
    struct header header = {key_of(block), block->size, 0, {0}};
    memcpy((uint8_t *)&header + sizeof header - STAMP_BYTES, stamp, STAMP_BYTES);
    struct hasher hasher;
    start_checksum(&hasher, &header.key, block->size);
    struct cursor cursor;
    start_cursor(&cursor, block);
    struct mapping *mapping = acquire_mapping(fd, status, max_mappings);
    if (!mapping)
        return write_to_descriptor(fd, &header, &cursor, &hasher);
    write_to_mapping(mapping->address, &header, &cursor, &hasher);
    release_mapping(mapping);
    return true;
}
