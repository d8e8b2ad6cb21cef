"""What runs inside vLLM. That may be another environment, so this needs only vLLM and its own dependencies.

It uses these of vLLM's extension points: a model loader, a logits processor and `LLMEngine`.
"""
