# For ibm-granite/granite-3.1-1b-a400m-instruct: FP8 everywhere, but INT4 experts in the middle layers.
weight: fp8_block
dynamic:
  - '+:model\.layers\.(8|9|1[0-5])\..*\.experts': {weight: int4_g32}
