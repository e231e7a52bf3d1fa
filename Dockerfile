# Adds the wheel to vLLM's own image. This file has not been built: the project's machines have no Docker engine.
#
#     make wheel && docker build -t vllm-mixedq .
#     docker run --gpus all --ipc host -p 8000:8000 vllm-mixedq MODEL --quantization mixedq
ARG VLLM_VERSION=v0.36.0
FROM vllm/vllm-openai:${VLLM_VERSION}

# With --no-deps, the image keeps its own torch and vLLM. They bring all that serving needs.
RUN --mount=type=bind,source=dist,target=/wheels \
    uv pip install --python "$(command -v python3)" --no-cache --no-deps /wheels/vllm_mixedq-*.whl
