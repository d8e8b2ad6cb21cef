"""The public sets that have a short name, such as gsm8k. A new one is a line here."""

_SUBJECTS = (
    *("algebra", "counting_and_probability", "geometry", "intermediate_algebra", "number_theory"),
    *("prealgebra", "precalculus"),
)
# name: (repository, configurations, default split)
NAMED: dict[str, tuple[str, tuple[str | None, ...], str]] = {
    "gsm8k": ("openai/gsm8k", ("main",), "test"),
    "math": ("EleutherAI/hendrycks_math", _SUBJECTS, "test"),
    "math500": ("HuggingFaceH4/MATH-500", (None,), "test"),
    "aime24": ("Maxwell-Jia/AIME_2024", (None,), "train"),
    "aime25": ("math-ai/aime25", (None,), "test"),
    "svamp": ("ChilleD/SVAMP", (None,), "train+test"),
    "asdiv": ("EleutherAI/asdiv", (None,), "validation"),
    "gpqa": ("Idavidrein/gpqa", ("gpqa_main",), "train"),
    "gpqa-diamond": ("Idavidrein/gpqa", ("gpqa_diamond",), "train"),
    "arc": ("allenai/ai2_arc", ("ARC-Easy", "ARC-Challenge"), "test"),
    "arc-easy": ("allenai/ai2_arc", ("ARC-Easy",), "test"),
    "arc-challenge": ("allenai/ai2_arc", ("ARC-Challenge",), "test"),
    "commonsenseqa": ("tau/commonsense_qa", (None,), "validation"),  # the test splits of these have no answers
    "triviaqa": ("mandarjoshi/trivia_qa", ("rc.nocontext",), "validation"),
    "nq": ("google-research-datasets/nq_open", (None,), "validation"),
    "mmlu": ("cais/mmlu", ("all",), "test"),
}
