// The table, as table.py, history.py and cohorts.py use it. numpy would give up the GIL at each of its steps.
// Other processes write to the rows meanwhile, so each field is read once, and no value is trusted.

#include "kernel.h"

#include <stdlib.h>

_Static_assert(sizeof(struct row) == 192, "The format has no padding.");

enum { TAG_SHIFT = 40, MARK_SHIFT = 32, MANY_KEYS = 512, HINT_BITS = 20, COHORT_POSITION_BITS = 7 };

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

void find_all_slots(struct rows rows, const uint64_t *keys, size_t count, int64_t *slots) {
    // A bucket costs nine misses of the processor's cache, and a long chain is looked up again and again.
    static volatile uint32_t hints[1 << HINT_BITS]; // Where this process last found some keys.
    size_t mask = rows.count - 1;
    bool uses_hints = count >= MANY_KEYS;
    for (size_t i = 0; i < count; i++) {
        if (i + 8 < count) {
            __builtin_prefetch((const void *)rows.each[keys[i + 8] & mask].index);
            if (uses_hints)
                __builtin_prefetch((const void *)&rows.each[hints[keys[i + 8] >> (64 - HINT_BITS)] & mask]);
        }
        volatile uint32_t *hint = &hints[keys[i] >> (64 - HINT_BITS)];
        size_t hinted = uses_hints ? *hint & mask : 0;
        slots[i] = uses_hints && rows.each[hinted].key == keys[i] ? (int64_t)hinted : find_slot(rows, keys[i]);
        if (uses_hints && slots[i] >= 0)
            *hint = slots[i];
    }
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

struct cohort {
    uint64_t name; // A hash of what its rows have in common.
    int64_t lowest_priority;
    size_t number; // From one. Zero marks a free place.
};

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15;
    return hash ^ hash >> 32;
}

bool find_cohorts(struct rows rows, size_t start, size_t num_rows, size_t step, int64_t tick, int64_t only_size,
                  struct cohorts *cohorts) {
    size_t num_places = 2 * num_rows + 1;
    struct cohort *places = calloc(num_places, sizeof *places);
    size_t *numbers = places ? calloc(num_rows + 1, sizeof *numbers) : NULL; // Of each row's cohort.
    for (size_t i = 0; numbers && i < num_rows; i++) {
        size_t slot = start + i * step;
        volatile struct row *row = &rows.each[slot];
        int64_t priority = row->priority, row_tick = row->tick, size = row->size;
        cohorts->charged_bytes += size;
        if ((uint64_t)row_tick > cohorts->latest_tick)
            cohorts->latest_tick = row_tick;
        if (size <= 0 || (only_size && size != only_size) || row_tick >= tick || (row->is_record && row->key))
            continue;
        uint64_t name = mix(mix(0, ((uint64_t)priority - 1) >> COHORT_POSITION_BITS), row_tick);
        name = mix(mix(name, (uint64_t)row->used << 32 | row->owner), row->retained);
        size_t place = name % num_places;
        while (places[place].number && places[place].name != name)
            place = (place + 1) % num_places;
        struct cohort *cohort = &places[place];
        if (!cohort->number) {
            cohorts->stops[cohorts->count] = 0;
            *cohort = (struct cohort){name, INT64_MAX, ++cohorts->count};
        }
        if (priority <= cohort->lowest_priority) {
            cohort->lowest_priority = priority;
            cohorts->leaders[cohort->number - 1] = slot;
        }
        cohorts->stops[cohort->number - 1]++;
        numbers[i] = cohort->number;
    }
    // A counting sort: each cohort's size becomes its start, and moves on to its stop.
    for (size_t i = 0, total = 0; i < cohorts->count; i++) {
        total += cohorts->stops[i];
        cohorts->stops[i] = total - cohorts->stops[i];
    }
    for (size_t i = 0; numbers && i < num_rows; i++) {
        if (numbers[i])
            cohorts->slots[cohorts->stops[numbers[i] - 1]++] = start + i * step;
    }
    bool had_memory = numbers;
    free(places);
    free(numbers);
    return had_memory;
}
