// Stores one block of a batch, by the same steps as a write lease, and in the same order. So a kill after any of them
// leaves what it would there. A thread has one slot open at a time, so a batch can have any size.

#include "kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct locked_slot {
    size_t slot;
    volatile struct row *row;
    char name[64];
    int fd;
    struct stat status;
};

static bool leave_to_python(struct storing *storing) {
    storing->needs_repair = true;
    return false;
}

static bool may_evict(volatile struct row *row, int64_t version, int64_t tick, size_t size) {
    bool is_unused = (row->priority ^ row->tick) == version && row->tick < tick;
    return is_unused && (size_t)row->size == size && !(row->is_record && row->key);
}

static void unindex(volatile struct row *row) {
    row->key = 0;
    row->priority = 0;
    row->tick = 0;
}

// No budget would count a new file of a pool that has been deleted. A writer that may not grow gives no inode.
static bool may_create(const struct storing *storing) {
    struct stat status;
    return status_of(&storing->directory, "table", &status) && status.st_ino == storing->table_inode;
}

// Lock the next candidate that nobody has used since it was chosen.
static bool lock_candidate(struct storing *storing, size_t size, struct locked_slot *locked) {
    const struct directory *directory = &storing->directory;
    for (size_t next; (next = storing->num_tried++) < storing->num_candidates;) {
        struct candidate candidate = storing->candidates[next];
        if ((size_t)candidate.slot >= storing->rows.count)
            continue;
        locked->slot = candidate.slot;
        locked->row = &storing->rows.each[candidate.slot];
        if (!may_evict(locked->row, candidate.version, storing->tick, size))
            continue;
        snprintf(locked->name, sizeof locked->name, "%s%zx", storing->slot_prefix, locked->slot);
        locked->fd = open_locked(directory, locked->name, false, size, &locked->status);
        if (locked->fd < 0 && errno == ENOENT && !locked->row->key && may_create(storing))
            locked->fd = create_slot(directory, locked->name, &locked->status);
        if (locked->fd < 0) {
            if (errno == EWOULDBLOCK || errno == EEXIST)
                continue;
            return leave_to_python(storing);
        }
        // Only now does the row hold still.
        if (may_evict(locked->row, candidate.version, storing->tick, size))
            return true;
        if (!locked->status.st_size && !locked->row->size)
            unlink_name(directory, locked->name); // The slot was released meanwhile, so its file must not exist.
        close_locked(locked->fd);
    }
    return false;
}

static bool unpublish(struct storing *storing, const struct locked_slot *locked) {
    volatile struct row *row = locked->row;
    bool was_published = row->key;
    storing->num_evicted += was_published;
    unindex(row);
    row->tick = storing->tick;
    if (!row->hash_bytes)
        return true;
    char name[BLOCK_NAME_BYTES];
    block_name((const uint8_t *)row->namespace, (const uint8_t *)row->hash, row->hash_bytes, name);
    if (was_published && locked->status.st_nlink == 2)
        return unlink_name(&storing->directory, name);
    return unlink_own(&storing->directory, name, locked->fd);
}

static void label(const struct storing *storing, volatile struct row *row, const struct block *block) {
    row->used = storing->used;
    row->owner = storing->owner;
    row->is_record = false;
    row->hash_bytes = block->hash_bytes;
    row->retained = storing->retained;
    memcpy((uint8_t *)row->namespace, block->namespace, NAMESPACE_BYTES);
    memcpy((uint8_t *)row->hash, block->hash, MAX_HASH_BYTES);
}

static bool fill(struct storing *storing, struct locked_slot *locked, const struct block *block) {
    bool is_new = !locked->status.st_size;
    size_t size = slot_bytes(block->size);
    // File.allocate says why it is truncated too.
    if (is_new && (posix_fallocate(locked->fd, 0, size) || ftruncate(locked->fd, size)))
        return false;
    label(storing, locked->row, block);
    // Mapping new pages would clear them first, so they are written through the descriptor.
    locked->status.st_size = size;
    return write_block(locked->fd, &locked->status, block, storing->stamp, is_new ? 0 : storing->max_mappings);
}

static enum outcome publish(struct storing *storing, const struct locked_slot *locked, size_t index) {
    const struct block *block = &storing->blocks[index];
    char name[BLOCK_NAME_BYTES];
    block_name(block->namespace, block->hash, block->hash_bytes, name);
    if (!link_name(&storing->directory, locked->name, name))
        return errno == EEXIST && find_slot(storing->rows, storing->keys[index]) >= 0 ? PRESENT : MISSING;
    locked->row->priority = storing->priorities[index];
    // Two threads could choose the same free entry.
    pthread_mutex_lock(&storing->index_mutex);
    publish_slot(storing->rows, locked->slot, storing->keys[index]);
    pthread_mutex_unlock(&storing->index_mutex);
    return STORED;
}

bool store_block(void *context, size_t index) {
    struct storing *storing = context;
    const struct block *block = &storing->blocks[index];
    if (find_slot(storing->rows, storing->keys[index]) >= 0) {
        storing->outcomes[index] = PRESENT; // Another writer has stored it since the batch began.
        return true;
    }
    struct locked_slot locked;
    if (!lock_candidate(storing, slot_bytes(block->size), &locked))
        return false;
    bool is_filled = unpublish(storing, &locked) && fill(storing, &locked, block);
    enum outcome outcome = is_filled ? publish(storing, &locked, index) : MISSING;
    if (outcome != STORED)
        unindex(locked.row);
    close_locked(locked.fd);
    storing->outcomes[index] = outcome;
    return outcome != MISSING || leave_to_python(storing);
}
