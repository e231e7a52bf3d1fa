# Block FP8 for most layers, per-channel FP8 for the MLP's output, and 16 bits at both ends of the model.
version: 1
weight: fp8_block
ignore: [model.layers.29]
dynamic:
  - '-:model\.layers\.0\.': {}
  - '+:.*\.down_proj': {weight: fp8_channel}
