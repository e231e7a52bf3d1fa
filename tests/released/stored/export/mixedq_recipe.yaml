# Written by mixedq 0.1.0 with rounding as below. The checkpoint serves with no recipe.
# model, planned for --bits 6.5 --target sm80
# 6.375 bits a weight, and 85.5KiB in all
# scored by gradients on 2 x 32 tokens of text.txt
# predicted KL on that text: 0.00855, with rtn rounding
version: 1
weight: int8_channel
dynamic:
  # self_attn.qkv_proj: 6.38 bits, and 33% of the damage
  - '+:model\.layers\.1\.self_attn\.(q|k|v)_proj$': int4_g32
  # self_attn.o_proj: 6.38 bits, and 26% of the damage
  - '+:model\.layers\.1\.self_attn\.o_proj$': int4_g32
  # mlp.gate_up_proj: 6.38 bits, and 26% of the damage
  - '+:model\.layers\.1\.mlp\.(gate|up)_proj$': int4_g32
  # mlp.down_proj: 6.38 bits, and 15% of the damage
  - '+:model\.layers\.1\.mlp\.down_proj$': int4_g32
