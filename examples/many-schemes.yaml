# Seven weight schemes in one model, with Q, K and V each running as its own.
version: 1
weight: fp8_block
fused: split
dynamic:
  - '+:.*\.q_proj': {weight: int5_g64, rounding: clip}
  - '+:.*\.k_proj': {weight: int6_g32_zp}
  - '+:.*\.v_proj': {weight: int8_channel, input: int8_token}
  - '+:.*\.o_proj': {weight: mxfp8}
  - '+:model\.layers\.1[45]\.mlp\.(gate|up)_proj': {weight: nvfp4, hadamard: true}
  - '+:.*\.down_proj': {weight: fp8_channel}
