// The table's two hash tables, as table.py and history.py use them. numpy would give up the GIL at each of its steps.
// Other processes write to the rows meanwhile, so each field is read once, and no value is trusted.

#include "kernel.h"

_Static_assert(sizeof(struct row) == 192, "The format has no padding.");

enum { TAG_SHIFT = 40, MARK_SHIFT = 32 };

static int64_t find_in_bucket(struct rows rows, size_t bucket, uint64_t key) {
    for (int way = NUM_WAYS - 1; way >= 0; way--) {
        // An entry is a slot plus one. The mask keeps an empty or damaged entry inside the table.
        size_t slot = ((size_t)rows.each[bucket].index[way] - 1) & (rows.count - 1);
        if (rows.each[slot].key == key)
            return slot;
    }
    return -1;
}

int64_t find_slot(struct rows rows, uint64_t key) {
    size_t bucket = key & (rows.count - 1);
    int64_t slot = find_in_bucket(rows, bucket, key);
    bool may_have_overflowed = rows.each[bucket].index[NUM_WAYS - 1];
    return slot < 0 && may_have_overflowed ? find_in_bucket(rows, bucket ^ 1, key) : slot;
}

int64_t read_past(struct rows rows, uint64_t key) {
    for (int way = 0; way < NUM_WAYS; way++) {
        uint64_t entry = rows.each[key & (rows.count - 1)].history[way];
        if (entry && entry >> TAG_SHIFT == key >> TAG_SHIFT)
            return entry & ((1ull << TAG_SHIFT) - 1);
    }
    return -1;
}

void write_past(struct rows rows, uint64_t key, uint8_t mark, uint32_t tick) {
    volatile uint64_t *bucket = rows.each[key & (rows.count - 1)].history;
    int chosen = 0;
    int64_t oldest = INT64_MIN;
    for (int way = 0; way < NUM_WAYS; way++) {
        uint64_t entry = bucket[way];
        int64_t age = entry >> TAG_SHIFT == key >> TAG_SHIFT ? INT64_MAX : (int32_t)(tick - (uint32_t)entry);
        if (age > oldest) {
            oldest = age;
            chosen = way;
        }
    }
    bucket[chosen] = key >> TAG_SHIFT << TAG_SHIFT | (uint64_t)mark << MARK_SHIFT | tick;
}

static volatile uint32_t *free_entry(struct rows rows, uint64_t key) {
    size_t bucket = key & (rows.count - 1);
    // A bucket's own keys fill it from the front, and an overflow fills the other one of its pair from the back.
    for (int step = 0; step < 2 * NUM_WAYS; step++) {
        volatile uint32_t *place = step < NUM_WAYS ? &rows.each[bucket].index[step]
                                                   : &rows.each[bucket ^ 1].index[2 * NUM_WAYS - 1 - step];
        uint32_t entry = *place;
        uint64_t other = entry && entry <= rows.count ? rows.each[entry - 1].key : 0;
        if (!other || (other ^ key) & (rows.count - 2))
            return place;
    }
    return &rows.each[bucket].index[NUM_WAYS - 1];
}

void publish_slot(struct rows rows, size_t slot, uint64_t key) {
    *free_entry(rows, key) = slot + 1;
    rows.each[slot].key = key;
}
