/* Reductions in NCCL's types, rounded after every step as a GPU rounds them. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "tests/standins/nccl_standin.h"

struct type {
    size_t size;
    bool is_signed;
    int fraction_bits; /* 0 for an integer. */
    uint64_t ceiling;  /* The code that an overflow gives: infinity, or for 8 bits the largest number. */
};

static const struct type types[] = {
    [NCCL_INT8] = {1, true, 0, 0},
    [NCCL_UINT8] = {1, false, 0, 0},
    [NCCL_INT32] = {4, true, 0, 0},
    [NCCL_UINT32] = {4, false, 0, 0},
    [NCCL_INT64] = {8, true, 0, 0},
    [NCCL_UINT64] = {8, false, 0, 0},
    [NCCL_FLOAT16] = {2, true, 10, 0x7c00},
    [NCCL_FLOAT32] = {4, true, 23, 0x7f800000},
    [NCCL_FLOAT64] = {8, true, 52, 0x7ff0000000000000},
    [NCCL_BFLOAT16] = {2, true, 7, 0x7f80},
    [NCCL_FLOAT8_E4M3] = {1, true, 3, 0x7e},
    [NCCL_FLOAT8_E5M2] = {1, true, 2, 0x7b},
};

size_t reduce_type_size(unsigned type) {
    return type < COUNT_OF(types) ? types[type].size : 0;
}

static uint64_t sign_bit(const struct type *type) {
    return UINT64_C(1) << (type->size * 8 - 1);
}

/* The exponent of the smallest step, which is that of the subnormal numbers. */
static int least_exponent(const struct type *type) {
    int bias = (int)(sign_bit(type) >> (type->fraction_bits + 1)) - 1;
    return 1 - bias - type->fraction_bits;
}

static double decode(const struct type *type, uint64_t code) {
    uint64_t magnitude = code & (sign_bit(type) - 1);
    if (magnitude > type->ceiling)
        return NAN;
    if (magnitude == type->ceiling && type->size > 1)
        return code & sign_bit(type) ? -INFINITY : INFINITY;
    uint64_t exponent = magnitude >> type->fraction_bits;
    uint64_t scale = exponent > 0 ? exponent - 1 : 0;
    double value =
        ldexp((double)(magnitude - (scale << type->fraction_bits)), least_exponent(type) + (int)scale);
    return code & sign_bit(type) ? -value : value;
}

static uint64_t encode(const struct type *type, double value) {
    uint64_t sign = signbit(value) ? sign_bit(type) : 0;
    if (isnan(value))
        return sign_bit(type) - 1;
    if (isinf(value))
        return sign | type->ceiling;
    int scale = value == 0 ? 0 : ilogb(value) - type->fraction_bits - least_exponent(type);
    scale = scale > 0 ? scale : 0;
    uint64_t steps = (uint64_t)nearbyint(ldexp(fabs(value), -least_exponent(type) - scale));
    uint64_t magnitude = ((uint64_t)scale << type->fraction_bits) + steps;
    return sign | (magnitude < type->ceiling ? magnitude : type->ceiling);
}

static double combine_reals(unsigned op, double a, double b) {
    switch (op) {
    case NCCL_PRODUCT:
        return a * b;
    case NCCL_MAX:
        return fmax(a, b);
    case NCCL_MIN:
        return fmin(a, b);
    default:
        return a + b;
    }
}

static uint64_t combine(const struct type *type, unsigned op, uint64_t a, uint64_t b) {
    if (type->fraction_bits > 0)
        return encode(type, combine_reals(op, decode(type, a), decode(type, b)));
    if (op != NCCL_MAX && op != NCCL_MIN)
        return op == NCCL_PRODUCT ? a * b : a + b;
    uint64_t offset = type->is_signed ? sign_bit(type) : 0;
    return ((a ^ offset) > (b ^ offset)) == (op == NCCL_MAX) ? a : b;
}

static uint64_t divide(const struct type *type, uint64_t code, int divisor) {
    if (type->fraction_bits > 0)
        return encode(type, decode(type, code) / divisor);
    if (!type->is_signed)
        return code / (uint64_t)divisor;
    return (uint64_t)((int64_t)((code ^ sign_bit(type)) - sign_bit(type)) / divisor);
}

static uint64_t load(const unsigned char *bytes, size_t size) {
    uint64_t code = 0;
    memcpy(&code, bytes, size);
    return code;
}

void reduce(unsigned type, unsigned op, void *total, const void *other, size_t count) {
    /* The type of most gradients takes a quicker way to the same result. */
    if (type == NCCL_FLOAT32) {
        for (size_t i = 0; i < count; i++)
            ((float *)total)[i] = (float)combine_reals(op, ((float *)total)[i], ((const float *)other)[i]);
        return;
    }
    size_t size = types[type].size;
    unsigned char *to = total;
    const unsigned char *from = other;
    for (size_t at = 0; at < count * size; at += size) {
        uint64_t result = combine(&types[type], op, load(to + at, size), load(from + at, size));
        memcpy(to + at, &result, size);
    }
}

void reduce_to_average(unsigned type, void *total, size_t count, int ranks) {
    size_t size = types[type].size;
    unsigned char *to = total;
    for (size_t at = 0; at < count * size; at += size) {
        uint64_t result = divide(&types[type], load(to + at, size), ranks);
        memcpy(to + at, &result, size);
    }
}
