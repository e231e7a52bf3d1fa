# A smoke test for lm-eval that downloads no data set: 16 model-written questions. Run it from the repository's root.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/lm_eval/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
