"""vLLM by itself, in its own environment. It answers each line of prompts with the number of tokens that it drew."""

import json
import os
import sys

if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    from vllm import LLM, SamplingParams

    engine = LLM(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        prompts, tokens = json.loads(line)
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        outputs = engine.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
        print(sum(len(each.outputs[0].token_ids) for each in outputs), file=replies, flush=True)
