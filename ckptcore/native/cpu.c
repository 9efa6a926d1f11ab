// Says which build of the core this CPU can run.

#include "core.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

// 1 for x86-64-v3 with PCLMUL, and 2 for x86-64-v4. The system must save the wide registers too.
i64 cpu_level(void) {
    uint32_t a, b, basic, extended, wide, d, saved;
    if (!__get_cpuid(1, &a, &b, &basic, &d) || !__get_cpuid(0x80000001, &a, &b, &extended, &d) ||
        !__get_cpuid_count(7, 0, &a, &wide, &b, &d) || !(basic & bit_OSXSAVE))
        return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    uint32_t v3 = bit_AVX | bit_F16C | bit_FMA | bit_MOVBE | bit_PCLMUL;
    if (!has_all(basic, v3) || !has_all(wide, bit_AVX2 | bit_BMI | bit_BMI2) ||
        !(extended & bit_LZCNT) || !has_all(saved, 0x6))
        return 0;
    uint32_t v4 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    return has_all(wide, v4) && has_all(saved, 0xE0) ? 2 : 1;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

// 1 with the CRC instructions, which every server has. NEON is always there.
i64 cpu_level(void) { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }

#else
i64 cpu_level(void) { return 0; }
#endif
