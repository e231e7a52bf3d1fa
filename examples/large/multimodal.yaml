# For a multimodal model such as Qwen3.5-27B. The vision tower stays in 16 bits, since no rule names it.
weight: int4_g64
rounding: gptq
ignore:
  - in_proj_a  # these two are tiny, and set how fast linear attention forgets
  - in_proj_b
dynamic:
  - '+:mtp\.': int8_g64  # no text runs through the MTP layer, so it gets no GPTQ
  - '+:.*(embed_tokens|lm_head)': int8_channel
