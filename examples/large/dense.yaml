# For a large dense model such as Qwen3-32B, on a 24 GiB card.
weight: int4_g128
rounding: gptq
kv_cache: int4_per_token_head
dynamic:
  - '+:.*(embed_tokens|lm_head)': int4_g64
