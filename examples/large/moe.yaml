# For a large MoE model that is published in FP8, such as DeepSeek-V3: 4-bit routed experts, and the rest as stored.
weight: stored
rounding: gptq
kv_cache: fp8
dynamic:
  - '+:.*\.experts': int4_g128
