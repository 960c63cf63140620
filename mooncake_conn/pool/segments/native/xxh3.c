// XXH3-64 with a seed, after its specification: https://github.com/Cyan4973/xxHash/blob/dev/doc/xxhash_spec.md

#include "kernel.h"

#include <string.h>

#define PRIME32_1 0x9E3779B1ULL
#define PRIME32_2 0x85EBCA77ULL
#define PRIME32_3 0xC2B2AE3DULL
#define PRIME64_1 0x9E3779B185EBCA87ULL
#define PRIME64_2 0xC2B2AE3D27D4EB4FULL
#define PRIME64_3 0x165667B19E3779F9ULL
#define PRIME64_4 0x85EBCA77C2B2AE63ULL
#define PRIME64_5 0x27D4EB2F165667C5ULL
#define PRIME_MX1 0x165667919E3779F9ULL
#define PRIME_MX2 0x9FB21C651E98DF25ULL

enum { STRIPES_PER_ROUND = 16, PREFETCH_BYTES = 1024 };

static const uint8_t DEFAULT_SECRET[SECRET_BYTES] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
};

// The inner loop, for each instruction set.

#define FUNCTION portable_stripes
#define TARGET
#define WIDTH 16
#define MULTIPLY(a, b) \
    ((vector){(uint64_t)(uint32_t)(a)[0] * (uint32_t)(b)[0], (uint64_t)(uint32_t)(a)[1] * (uint32_t)(b)[1]})
#define SWAP(a) ((vector){(a)[1], (a)[0]})
#define STREAM(to, a) (*(unaligned *)(to) = (a))
#include "stripes.h"

#ifdef __x86_64__
#include <immintrin.h>

#define FUNCTION avx2_stripes
#define TARGET __attribute__((target("avx2")))
#define WIDTH 32
#define MULTIPLY(a, b) ((vector)_mm256_mul_epu32((__m256i)(a), (__m256i)(b)))
#define SWAP(a) ((vector)_mm256_shuffle_epi32((__m256i)(a), _MM_SHUFFLE(1, 0, 3, 2)))
#define STREAM(to, a) _mm256_stream_si256((__m256i *)(to), (__m256i)(a))
#include "stripes.h"

#define FUNCTION avx512_stripes
#define TARGET __attribute__((target("avx512f")))
#define WIDTH 64
#define MULTIPLY(a, b) ((vector)_mm512_mul_epu32((__m512i)(a), (__m512i)(b)))
#define SWAP(a) ((vector)_mm512_shuffle_epi32((__m512i)(a), _MM_SHUFFLE(1, 0, 3, 2)))
#define STREAM(to, a) _mm512_stream_si512((__m512i *)(to), (__m512i)(a))
#include "stripes.h"
#endif

static __typeof__(&portable_stripes) stripes = portable_stripes;

const char *const *instruction_sets(void) {
    static const char *const names[] = {"AVX-512", "AVX2", "portable", NULL};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return __builtin_cpu_supports("avx512f") ? names : names + 1;
#endif
    return names + 2;
}

bool use_instruction_set(const char *name) {
    const char *const *known = instruction_sets();
    while (*known && strcmp(*known, name))
        known++;
    if (!*known)
        return false;
    stripes = portable_stripes;
#ifdef __x86_64__
    if (!strcmp(name, "AVX2"))
        stripes = avx2_stripes;
    if (!strcmp(name, "AVX-512"))
        stripes = avx512_stripes;
#endif
    return true;
}

void fence_stores(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
    atomic_thread_fence(memory_order_release);
}

// Inputs of up to 240 bytes.

static uint64_t read64(const uint8_t *bytes) {
    uint64_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static uint64_t read32(const uint8_t *bytes) {
    uint32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static uint64_t rotate_left(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }

static uint64_t folded_product(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t avalanche(uint64_t value) {
    value = (value ^ value >> 37) * PRIME_MX1;
    return value ^ value >> 32;
}

static uint64_t avalanche_xxh64(uint64_t value) {
    value = (value ^ value >> 33) * PRIME64_2;
    value = (value ^ value >> 29) * PRIME64_3;
    return value ^ value >> 32;
}

static uint64_t secret_pair(size_t offset) {
    return read64(DEFAULT_SECRET + offset) ^ read64(DEFAULT_SECRET + offset + 8);
}

static uint64_t hash_small(const uint8_t *input, size_t length, uint64_t seed) {
    if (length == 0)
        return avalanche_xxh64(seed ^ secret_pair(56));
    if (length <= 3) {
        uint64_t combined = input[length - 1] | length << 8 | (uint64_t)input[0] << 16;
        combined |= (uint64_t)input[length / 2] << 24;
        return avalanche_xxh64(((read32(DEFAULT_SECRET) ^ read32(DEFAULT_SECRET + 4)) + seed) ^ combined);
    }
    if (length <= 8) {
        seed ^= (uint64_t)__builtin_bswap32((uint32_t)seed) << 32;
        uint64_t value = (secret_pair(8) - seed) ^ (read32(input + length - 4) | read32(input) << 32);
        value = (value ^ rotate_left(value, 49) ^ rotate_left(value, 24)) * PRIME_MX2;
        value = (value ^ ((value >> 35) + length)) * PRIME_MX2;
        return value ^ value >> 28;
    }
    uint64_t low = (secret_pair(24) + seed) ^ read64(input);
    uint64_t high = (secret_pair(40) - seed) ^ read64(input + length - 8);
    return avalanche(length + __builtin_bswap64(low) + high + folded_product(low, high));
}

static uint64_t mix(const uint8_t *data, size_t secret_offset, uint64_t seed) {
    const uint8_t *secret = DEFAULT_SECRET + secret_offset;
    return folded_product(read64(data) ^ (read64(secret) + seed), read64(data + 8) ^ (read64(secret + 8) - seed));
}

static uint64_t hash_short(const uint8_t *input, size_t length, uint64_t seed) {
    if (length <= 16)
        return hash_small(input, length, seed);
    uint64_t sum = length * PRIME64_1;
    if (length <= 128) {
        for (size_t i = 0; i <= (length - 1) / 32; i++)
            sum += mix(input + 16 * i, 32 * i, seed) + mix(input + length - 16 * (i + 1), 32 * i + 16, seed);
        return avalanche(sum);
    }
    for (size_t i = 0; i < 8; i++)
        sum += mix(input + 16 * i, 16 * i, seed);
    sum = avalanche(sum);
    for (size_t i = 8; i < length / 16; i++)
        sum += mix(input + 16 * i, 16 * (i - 8) + 3, seed);
    return avalanche(sum + mix(input + length - 16, 119, seed));
}

// Inputs of any length, in runs.

void hasher_start(struct hasher *hasher, size_t length, uint64_t seed) {
    static const uint64_t initial[8] = {PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3,
                                        PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1};
    memcpy(hasher->accumulators, initial, sizeof initial);
    for (size_t offset = 0; offset < SECRET_BYTES; offset += 8) {
        uint64_t word = read64(DEFAULT_SECRET + offset) + (offset % 16 ? -seed : seed);
        memcpy(hasher->secret + offset, &word, sizeof word);
    }
    hasher->seed = seed;
    hasher->length = length;
    hasher->position = 0;
}

// Return how many bytes go through the inner loop. The stripe with the input's last byte never does.
static size_t striped_bytes(const struct hasher *hasher) {
    return hasher->length > MAX_SHORT_BYTES ? (hasher->length - 1) / STRIPE_BYTES * STRIPE_BYTES : 0;
}

static void keep_tail(struct hasher *hasher, const uint8_t *run, size_t length) {
    size_t tail_start = hasher->length - smaller(hasher->length, MAX_SHORT_BYTES);
    if (hasher->position + length <= tail_start)
        return;
    size_t skipped = tail_start - smaller(tail_start, hasher->position);
    memcpy(hasher->tail + (hasher->position + skipped - tail_start), run + skipped, length - skipped);
}

static void accumulate(struct hasher *hasher, const uint8_t *run, size_t length) {
    size_t end = hasher->position + length;
    size_t stop = smaller(end, striped_bytes(hasher));
    while (hasher->position < stop) {
        size_t carried = hasher->position % STRIPE_BYTES;
        size_t step = (stop - hasher->position) / STRIPE_BYTES * STRIPE_BYTES;
        if (step && !carried) {
            stripes(hasher, run, NULL, NULL, step / STRIPE_BYTES);
        } else {
            step = smaller(STRIPE_BYTES - carried, stop - hasher->position);
            memcpy(hasher->carry + carried, run, step);
            if (carried + step == STRIPE_BYTES)
                stripes(hasher, hasher->carry, NULL, NULL, 1);
        }
        run += step;
        hasher->position += step;
    }
    hasher->position = end;
}

void hasher_add(struct hasher *hasher, const uint8_t *run, size_t length) {
    keep_tail(hasher, run, length);
    accumulate(hasher, run, length);
}

void copy_and_hash(struct hasher *hasher, uint8_t *to, const uint8_t *from, size_t length) {
    // The inner loop stores whole lines, and hashes whole stripes. What lies before and after them goes by itself.
    size_t copied = smaller(-(uintptr_t)to % STRIPE_BYTES, length);
    if (copied)
        memcpy(to, from, copied);
    if (hasher) {
        keep_tail(hasher, from, length);
        size_t hashed = smaller(-hasher->position % STRIPE_BYTES, length);
        accumulate(hasher, from, hashed);
        size_t unhashed = striped_bytes(hasher) - smaller(striped_bytes(hasher), hasher->position);
        size_t count = smaller(unhashed, smaller(length - hashed, length - copied)) / STRIPE_BYTES;
        if (count)
            stripes(hasher, from + hashed, to + copied, from + copied, count);
        hasher->position += count * STRIPE_BYTES;
        hashed += count * STRIPE_BYTES;
        copied += count * STRIPE_BYTES;
        accumulate(hasher, from + hashed, length - hashed);
    }
    size_t count = (length - copied) / STRIPE_BYTES;
    if (count)
        stripes(NULL, NULL, to + copied, from + copied, count);
    copied += count * STRIPE_BYTES;
    if (copied < length)
        memcpy(to + copied, from + copied, length - copied);
}

uint64_t hasher_finish(struct hasher *hasher) {
    if (hasher->length <= MAX_SHORT_BYTES)
        return hash_short(hasher->tail, hasher->length, hasher->seed);
    uint64_t *sums = hasher->accumulators;
    const uint8_t *last_stripe = hasher->tail + MAX_SHORT_BYTES - STRIPE_BYTES;
    const uint8_t *last_secret = hasher->secret + SECRET_BYTES - STRIPE_BYTES - 7;
    for (size_t i = 0; i < 8; i++) {
        uint64_t data = read64(last_stripe + 8 * i);
        uint64_t keyed = data ^ read64(last_secret + 8 * i);
        sums[i ^ 1] += data;
        sums[i] += (keyed & UINT32_MAX) * (keyed >> 32);
    }
    uint64_t result = hasher->length * PRIME64_1;
    for (size_t i = 0; i < 8; i += 2) {
        const uint8_t *secret = hasher->secret + 11 + 8 * i;
        result += folded_product(sums[i] ^ read64(secret), sums[i + 1] ^ read64(secret + 8));
    }
    return avalanche(result);
}

uint64_t xxh3(const uint8_t *data, size_t length, uint64_t seed) {
    if (length <= MAX_SHORT_BYTES)
        return hash_short(data, length, seed);
    struct hasher hasher;
    hasher_start(&hasher, length, seed);
    hasher_add(&hasher, data, length);
    return hasher_finish(&hasher);
}
