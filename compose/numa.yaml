# Keeps each role on CPUs of your choice, such as a socket each. `lscpu` lists the NUMA nodes.
# A replica uses one NUMA node of its set, so scale a role to at least as many as its set has.
# Memory follows by first touch, so SYS_NICE is not needed.
services:
  prefill:
    cpuset: ${PREFILL_CPUS:?Set PREFILL_CPUS to a list such as 0-15}
  decode:
    cpuset: ${DECODE_CPUS:?Set DECODE_CPUS to a list such as 16-31}
  router:
    cpuset: ${ROUTER_CPUS:-}
