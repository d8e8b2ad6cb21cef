"""The names of the signals, pools and strategies, and the constants in their definitions."""

SIGNALS = ("topk", "mlp", "attention", "ig", "residual", "neurons")
ACTIVATIONS = ("mlp", "residual", "neurons")  # the signals that are vectors which the model computes with
DEFAULT_SIGNALS = ("topk", "mlp", "attention")

VECTOR_POOLS = ("first", "last", "mean", "prompt", "answer", "think")  # one vector for each trace
SEQUENCE_POOLS = ("steps", "tokens")  # one vector for each of several tokens
STEP_MEANS = "step_means"  # comes with the pool `steps`, which has each step's last token
UNIT_POOLS = {"step": "steps", "token": "tokens"}  # what a probe of each unit is trained on
DEFAULT_POOLS = ("first", "last", "mean", "prompt")

PLAIN_TEXT = "plain_text"  # marks a trace, and its sampling settings in a store
PASS_RATE = "pass_rate"  # a label that any graded traces have

TOP_K = 20
CHOSEN_COLUMN, ENTROPY_COLUMN = TOP_K, TOP_K + 1  # in a `topk` vector, after the sorted log-probabilities
ATTENTION_STATISTICS = ("entropy", "maximum", "first_token", "prompt", "earlier_response", "self")
ATTENTION_STRIDE = 32
IG_BINS = 16
IG_LARGE_ERROR = 0.1  # of the median completeness
IMPLAUSIBLE_NATS = 1.0  # by which a token's surprise may exceed the entropy, on average

PROBE_STRATEGIES = ("best-of-n", "probe-weighted")
CONFIDENCE_STRATEGIES = ("confidence-weighted", "confidence-filtered")
STRATEGIES = ("majority", *PROBE_STRATEGIES, *CONFIDENCE_STRATEGIES)
LOOP = "loop"

THINKING_MODES = ("full", "none", "priority", "metacognition", "empty-metacognition")

PROBE_RULE, COMBINED_RULE = "probe", "probe_with_confidence"  # by which an exit probe may stop
