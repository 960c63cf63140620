// The inner loop. xxh3.c includes this file once for each instruction set, with these macros:
//   FUNCTION, TARGET   the function's name and attributes
//   WIDTH              the bytes in a vector
//   MULTIPLY(a, b)     the 64-bit products of the low halves of each lane
//   SWAP(a)            the vector with each pair of lanes exchanged
//   STREAM(to, a)      a streaming store to an aligned address

// Hash `count` stripes at `input`, while copying as many from `from` to `to`. `hasher` or `to` may be NULL.
// The two halves have their own addresses, since the hash counts from the payload's start and a store from a line's.
TARGET static void FUNCTION(struct hasher *hasher, const uint8_t *input, uint8_t *to, const uint8_t *from,
                            size_t count) {
    typedef uint64_t vector __attribute__((vector_size(WIDTH)));
    typedef uint64_t unaligned __attribute__((vector_size(WIDTH), aligned(1), may_alias));
    enum { VECTORS = STRIPE_BYTES / WIDTH };

    vector sums[VECTORS] = {0};
    size_t stripe = 0;
    if (hasher) {
        stripe = hasher->position / STRIPE_BYTES % STRIPES_PER_ROUND;
        for (int i = 0; i < VECTORS; i++)
            sums[i] = ((const unaligned *)hasher->accumulators)[i];
    }
    const uintptr_t ahead = (uintptr_t)(hasher ? input : from) + PREFETCH_BYTES;
    for (size_t offset = 0; offset < count * STRIPE_BYTES; offset += STRIPE_BYTES) {
        __builtin_prefetch((const void *)(ahead + offset));
        if (hasher) {
            const unaligned *secret = (const unaligned *)(hasher->secret + 8 * stripe);
            for (int i = 0; i < VECTORS; i++) {
                vector data = ((const unaligned *)(input + offset))[i];
                vector keyed = data ^ secret[i];
                sums[i] += SWAP(data) + MULTIPLY(keyed, keyed >> 32);
            }
            if (++stripe == STRIPES_PER_ROUND) {
                const vector prime = (vector){0} + PRIME32_1;
                secret = (const unaligned *)(hasher->secret + SECRET_BYTES - STRIPE_BYTES);
                for (int i = 0; i < VECTORS; i++) {
                    vector mixed = sums[i] ^ (sums[i] >> 47) ^ secret[i];
                    sums[i] = MULTIPLY(mixed, prime) + (MULTIPLY(mixed >> 32, prime) << 32);
                }
                stripe = 0;
            }
        }
        if (!to)
            continue;
        vector line[VECTORS];
        for (int i = 0; i < VECTORS; i++)
            line[i] = ((const unaligned *)(from + offset))[i];
        for (int i = 0; i < VECTORS; i++)
            STREAM((vector *)(to + offset) + i, line[i]);
    }
    if (hasher) {
        for (int i = 0; i < VECTORS; i++)
            ((unaligned *)hasher->accumulators)[i] = sums[i];
    }
}

#undef FUNCTION
#undef TARGET
#undef WIDTH
#undef MULTIPLY
#undef SWAP
#undef STREAM
