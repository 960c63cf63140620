// The kept mappings. mapping.py says why they are kept, and has this file's twin.

#include "kernel.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { NUM_BUCKETS = 1 << 15 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct mapping *buckets[NUM_BUCKETS];
static size_t num_kept;
static atomic_size_t kept_bytes;

size_t mapped_bytes(void) { return kept_bytes; }

void lock_mappings(void) { pthread_mutex_lock(&mutex); }

void unlock_mappings(void) { pthread_mutex_unlock(&mutex); }

void release_mapping(struct mapping *mapping) {
    if (mapping && --mapping->references == 0) {
        munmap(mapping->address, mapping->size);
        free(mapping);
    }
}

// Return the link that leads to an inode's mapping, or else the end of its bucket.
static struct mapping **find(dev_t device, ino_t inode) {
    struct mapping **link = &buckets[inode % NUM_BUCKETS];
    while (*link && ((*link)->inode != inode || (*link)->device != device))
        link = &(*link)->next;
    return link;
}

static void drop(struct mapping **link) {
    struct mapping *mapping = *link;
    if (mapping) {
        *link = mapping->next;
        num_kept--;
        kept_bytes -= mapping->size;
        release_mapping(mapping);
    }
}

struct mapping *acquire_mapping(int fd, const struct stat *status, size_t limit) {
    size_t size = status->st_size;
    lock_mappings();
    struct mapping **link = find(status->st_dev, status->st_ino);
    struct mapping *mapping = *link;
    if (mapping && mapping->size == size) {
        mapping->references++;
        unlock_mappings();
        return mapping;
    }
    drop(link);
    bool has_room = num_kept < limit;
    num_kept += has_room;
    unlock_mappings();
    if (!has_room)
        return NULL;

    // Mapping is slow, so other threads go on meanwhile.
    mapping = malloc(sizeof *mapping);
    void *address = mapping ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0) : MAP_FAILED;
    lock_mappings();
    if (address == MAP_FAILED) {
        num_kept--;
        free(mapping);
        mapping = NULL;
    } else {
        link = find(status->st_dev, status->st_ino);
        drop(link); // Another thread may have mapped it too.
        *mapping = (struct mapping){*link, status->st_dev, status->st_ino, address, size, .references = 2};
        *link = mapping;
        kept_bytes += size;
    }
    unlock_mappings();
    return mapping;
}

void drop_mapping(dev_t device, ino_t inode) {
    lock_mappings();
    drop(find(device, inode));
    unlock_mappings();
}

void drop_all_mappings(void) {
    for (size_t bucket = 0; bucket < NUM_BUCKETS && kept_bytes;) {
        lock_mappings();
        while (bucket < NUM_BUCKETS && !buckets[bucket])
            bucket++;
        struct mapping *mapping = bucket < NUM_BUCKETS ? buckets[bucket] : NULL;
        if (mapping) {
            mapping->references++; // It is unmapped outside the lock, for which a thread may wait with the GIL.
            drop(&buckets[bucket]);
        }
        unlock_mappings();
        release_mapping(mapping);
    }
}

void drop_truncated_mappings(size_t num_checks) {
    static size_t bucket; // Each call goes on where the last one stopped.
    size_t num_checked = 0;
    bool is_empty = false;
    for (size_t step = 0; step < NUM_BUCKETS && num_checked < num_checks && !is_empty; step++) {
        lock_mappings();
        bucket = (bucket + 1) % NUM_BUCKETS;
        for (struct mapping **link = &buckets[bucket]; *link; num_checked++) {
            unsigned char residence = 1;
            mincore((*link)->address, 1, &residence);
            if (residence & 1)
                link = &(*link)->next;
            else
                drop(link);
        }
        is_empty = !num_kept;
        unlock_mappings();
    }
}
