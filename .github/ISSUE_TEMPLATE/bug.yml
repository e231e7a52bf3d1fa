name: Bug report
description: A crash, a wrong answer, or something slower than stock vLLM
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened
      description: Say what you expected, and whether it also happens without `--quantization mixedq`.
    validations:
      required: true
  - type: textarea
    id: command
    attributes:
      label: The command, the model and the recipe
      render: shell
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `mixedq doctor`
      description: Run it on the machine that has the problem. It lists the versions and the GPU, and checks every kernel.
      render: text
    validations:
      required: true
  - type: textarea
    id: log
    attributes:
      label: The log
      description: Include the table that starts with `mixedq:`, and any traceback. Remove tokens and private prompts.
      render: text
