// Finds the kernel builds that this CPU and this kernel can run.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kvrelay {

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels,
    avx512_vnni_kernels, avx512_bf16_kernels, amx_kernels, avx512_bf16_model_kernels,
    amx_model_kernels;

#if defined(KVRELAY_TESTING)
// A testing build may leave out the builds that its CPU cannot run.
[[gnu::weak]] extern const Kernels avx2_kernels, avx_vnni_kernels, avx512_kernels,
    avx512_vnni_kernels, avx512_bf16_kernels, amx_kernels;
#endif

namespace {

#if defined(__x86_64__)
[[maybe_unused]] bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1u << 4;
}

bool request_amx() {
  constexpr unsigned kFeatures = 1u << 22 | 1u << 24 | 1u << 25;  // bfloat16, tiles and int8
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return false;
  // Linux raises SIGILL on tile instructions until the process has asked for their state.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return (edx & kFeatures) == kFeatures &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<Build> find_builds() {
  std::vector<Build> builds;
#if defined(__x86_64__)
  // Each level includes the ones before it. Every CPU with AVX2 has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  if (bf16 && request_amx()) builds.push_back({"amx", &amx_kernels});
  if (bf16) builds.push_back({"avx512_bf16", &avx512_bf16_kernels});
  if (vnni) builds.push_back({"avx512_vnni", &avx512_vnni_kernels});
#if defined(KVRELAY_AVX_VNNI)
  if (avx2 && has_avx_vnni()) builds.push_back({"avx_vnni", &avx_vnni_kernels});
#endif
  if (avx512) builds.push_back({"avx512", &avx512_kernels});
  if (avx2) builds.push_back({"avx2", &avx2_kernels});
#endif
  builds.push_back({"portable", &portable_kernels});
#if defined(KVRELAY_TESTING)
  builds.push_back({"amx_model", &amx_model_kernels});
  builds.push_back({"avx512_bf16_model", &avx512_bf16_model_kernels});
#endif
  return builds;
}

}  // namespace

const std::vector<Build>& supported_builds() {
  static const std::vector<Build> builds = find_builds();
  return builds;
}

}  // namespace kvrelay
