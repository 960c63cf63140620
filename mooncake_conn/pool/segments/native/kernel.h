// The native kernel. Only module.c knows Python, so everything declared here may run without the GIL.

#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel reads and writes little-endian integers in place."
#endif

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

// xxh3.c: XXH3-64 of bytes that arrive in runs of any length, and may be copied on the way.

enum { STRIPE_BYTES = 64, SECRET_BYTES = 192, MAX_SHORT_BYTES = 240 };

struct hasher {
    uint64_t accumulators[8];
    uint8_t secret[SECRET_BYTES];
    uint8_t carry[STRIPE_BYTES];   // The start of a stripe that the next run completes.
    uint8_t tail[MAX_SHORT_BYTES]; // The end of the input.
    uint64_t seed;
    size_t length;   // Of the whole input.
    size_t position; // The bytes that have arrived.
};

// The names of the instruction sets that this processor has, best first, and then NULL.
const char *const *instruction_sets(void);
bool use_instruction_set(const char *name);
void hasher_start(struct hasher *hasher, size_t length, uint64_t seed);
void hasher_add(struct hasher *hasher, const uint8_t *run, size_t length);
uint64_t hasher_finish(struct hasher *hasher);
uint64_t xxh3(const uint8_t *data, size_t length, uint64_t seed);
// `hasher` may be NULL. The stores stream past the cache, and so need not read the lines that they overwrite.
// Call `fence_stores` before another thread or process may look at them.
void copy_and_hash(struct hasher *hasher, uint8_t *to, const uint8_t *from, size_t length);
void fence_stores(void);

// threads.c

// Call `work` with each index below `count`, until it returns false. Return how many leading calls returned true.
size_t for_each(bool (*work)(void *context, size_t index), void *context, size_t count, size_t total_bytes);
// Zero lets the threads follow the free cores.
void use_threads(int count);
void use_quota(int num_cores);
// A fork waits for the calls of `work` that are under way, so that the child inherits none of their locks.
void pause_work(void);
void resume_work(bool is_child);

// mappings.c: the kept mappings of this process, by inode.

struct mapping {
    struct mapping *next;
    dev_t device;
    ino_t inode;
    uint8_t *address;
    size_t size;
    atomic_size_t references;
};

// Return a file's mapping, which is made if fewer than `limit` are kept, or NULL. Release it after use.
struct mapping *acquire_mapping(int fd, const struct stat *status, size_t limit);
void release_mapping(struct mapping *mapping);
void drop_mapping(dev_t device, ino_t inode);
size_t mapped_bytes(void);
void drop_all_mappings(void);
void drop_truncated_mappings(size_t num_checks);
void lock_mappings(void);
void unlock_mappings(void);

// files.c: opens, locks and links a pool's files. Where one of these fails, Python finds the cause.

struct directory {
    const char *root; // The path of a file, up to its name within the pool.
    size_t root_length;
    uid_t user;
    long long group; // Negative for a private pool.
};

// These two return a locked descriptor, or -1 with errno set.
int open_locked(const struct directory *directory, const char *name, bool is_shared, size_t size, struct stat *status);
int create_slot(const struct directory *directory, const char *name, struct stat *status);
bool is_allocated(const struct stat *status, size_t size);
// These four return false with errno set.
bool status_of(const struct directory *directory, const char *name, struct stat *status);
bool unlink_name(const struct directory *directory, const char *name);
bool unlink_own(const struct directory *directory, const char *name, int fd);
bool link_name(const struct directory *directory, const char *source, const char *name);
void close_locked(int fd);

// table.c

enum { NUM_WAYS = 8, NAMESPACE_BYTES = 16, MAX_HASH_BYTES = 32 };

struct row {
    uint64_t key;
    int64_t priority;
    int64_t tick;
    int64_t size;
    uint32_t used;
    uint32_t owner;
    uint16_t is_record;
    uint16_t abandoned;
    uint16_t hash_bytes;
    uint16_t retained;
    uint8_t namespace[NAMESPACE_BYTES];
    uint8_t hash[MAX_HASH_BYTES];
    uint32_t index[NUM_WAYS];
    uint64_t history[NUM_WAYS];
};

struct rows {
    volatile struct row *each;
    size_t count; // A power of two, from two.
};

int64_t find_slot(struct rows rows, uint64_t key);
void find_all_slots(struct rows rows, const uint64_t *keys, size_t count, int64_t *slots);
// Return a key's entry in the history without its tag, or -1.
int64_t read_past(struct rows rows, uint64_t key);
void write_past(struct rows rows, uint64_t key, uint8_t mark, uint32_t tick);
void publish_slot(struct rows rows, size_t slot, uint64_t key);

// The fields are those of `Cohorts` in cohorts.py. Each array has room for one number for each row that is read.
struct cohorts {
    int64_t *leaders, *stops, *slots;
    size_t count;
    uint64_t latest_tick, charged_bytes;
};

bool find_cohorts(struct rows rows, size_t start, size_t num_rows, size_t step, int64_t tick, int64_t only_size,
                  struct cohorts *cohorts);

// segments.c: one block, between a segment and a caller's pieces.

enum { KEY_BYTES = 64, STAMP_BYTES = 56, MAX_AXES = 64 };
enum { BLOCK_NAME_BYTES = sizeof "blocks/." + 2 * (NAMESPACE_BYTES + MAX_HASH_BYTES) };

// An array, as equal runs of adjacent bytes. The axes are those outside a run.
struct piece {
    uint8_t *start;
    size_t run_bytes;
    size_t num_runs;
    int num_axes;
    const ssize_t *shape;
    const ssize_t *strides;
    ssize_t row_stride; // Zero unless the array has a row for each block.
};

struct block {
    const uint8_t *namespace;
    uint8_t hash[MAX_HASH_BYTES];
    uint32_t hash_bytes;
    size_t size; // Of the payload, and of the pieces together.
    const struct piece *pieces;
    ssize_t row;
    bool is_corrupt; // Set by a read that fails the checksum.
};

size_t slot_bytes(size_t payload_bytes);
const char *block_name(const uint8_t *namespace, const uint8_t *hash, size_t hash_bytes, char name[BLOCK_NAME_BYTES]);
bool read_block(const struct directory *directory, struct block *block, bool verify, size_t max_mappings);
// `stamp` is the header from its nonce on.
bool write_block(int fd, const struct stat *status, const struct block *block, const uint8_t *stamp,
                 size_t max_mappings);

// slots.c: a batch of blocks, from their victims' eviction to their publication.

struct candidate {
    int64_t slot;
    int64_t version;
};

enum outcome { MISSING, STORED, PRESENT };

struct storing {
    struct directory directory;
    struct rows rows;
    const char *slot_prefix;
    unsigned long long table_inode;
    const struct block *blocks;
    const uint64_t *keys;
    const int64_t *priorities;
    const struct candidate *candidates;
    size_t num_candidates;
    long long tick;
    unsigned int used, owner;
    unsigned short retained;
    const uint8_t *stamp;
    ssize_t max_mappings;

    uint8_t *outcomes; // One for each block.
    atomic_size_t num_tried;
    atomic_size_t num_evicted;
    atomic_bool needs_repair;
    pthread_mutex_t index_mutex;
};

bool store_block(void *storing, size_t index);
