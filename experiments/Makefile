# From the project's root: make -f experiments/Makefile NAME
include Makefile

.PHONY: planted shift study trivia figures monitored fewer-samples early-exit early-exit-traces early-exit-replay early-exit-results early-exit-checks first-error mistakes false-spans tau-bench steered gains adaptive mersl trained claims-sets claims-tests claims-again claims-probe claims-loop claims-judge claims-refusals claims-pam claims-mersl

# README.md has each run's protocol. DATA holds the public problem sets.
DATA ?= ../shared/data

# All four signals.
figures: .venv/.core
	$(BIN)/probekit run --model HuggingFaceTB/SmolLM2-360M-Instruct --dtype bfloat16 --out runs/smollm2 \
		--train $(DATA)/mawps/addsub.jsonl $(DATA)/mawps/multiarith.jsonl $(DATA)/mawps/singleeq.jsonl \
			$(DATA)/mawps/singleop.jsonl $(DATA)/gsm8k/train.jsonl \
		--test $(DATA)/svamp/test.jsonl $(DATA)/aime24/test.jsonl \
		--limit 36 --samples 4 --temperature 0.7 --max-new-tokens 192 --prompt-template '{question}' \
		--signals topk mlp attention ig --ig-steps 8

# The study. Each set is FILE:PROBLEMS, and the last is kept for the shift.
STUDY_SETS ?= mawps/addsub:100 mawps/multiarith:50 mawps/singleeq:150 mawps/singleop:100 asdiv/test:250 gsm8k/train:50 svamp/test:250
STUDY_MODEL := --model HuggingFaceTB/SmolLM2-360M-Instruct --dtype bfloat16
STUDY_SAMPLING := --samples 8 --temperature 0.7 --batch-size 400
STUDY_SIGNALS := --signals topk mlp --layers $(shell seq 1 2 31)
STUDY_STORES = $(foreach set,$(STUDY_SETS),runs/study/activations/$(subst /,-,$(firstword $(subst :, ,$(set)))).zarr)
study: .venv/.core
	set -e; for set in $(STUDY_SETS); do file=$${set%:*}; name=$$(echo $$file | tr / -); \
		$(BIN)/probekit generate $(DATA)/$$file.jsonl $(STUDY_MODEL) --out runs/study/traces/$$name.jsonl --limit $${set#*:} \
			$(STUDY_SAMPLING) --max-new-tokens 256 --prompt-template '{question}'; \
		$(BIN)/probekit grade runs/study/traces/$$name.jsonl --out runs/study/graded/$$name.jsonl; \
		$(BIN)/probekit extract runs/study/graded/$$name.jsonl $(STUDY_MODEL) --out runs/study/activations/$$name.zarr \
			$(STUDY_SIGNALS) --pool last mean answer steps; \
	done
	$(BIN)/probekit probe $(filter-out $(lastword $(STUDY_STORES)),$(STUDY_STORES)) --test $(lastword $(STUDY_STORES)) --out runs/study
	$(BIN)/python -m experiments.votes runs/study
	cp runs/study/votes.png figures/study_votes.png

trivia: .venv/.core
	$(BIN)/python -m experiments.trivia problems $(DATA)/triviaqa/sample.jsonl runs/trivia/problems.jsonl
	$(BIN)/probekit generate runs/trivia/problems.jsonl $(STUDY_MODEL) --out runs/trivia/traces.jsonl $(STUDY_SAMPLING) \
		--system '' --prompt-template 'Answer in a few words. {question}' --prefill 'Answer:' --stop-at '\n' --max-new-tokens 24
	$(BIN)/python -m experiments.trivia label runs/trivia/traces.jsonl runs/trivia/graded/trivia.jsonl
	$(BIN)/probekit extract runs/trivia/graded/trivia.jsonl $(STUDY_MODEL) --out runs/trivia/trivia.zarr $(STUDY_SIGNALS) --pool last mean
	$(BIN)/probekit probe runs/trivia/trivia.zarr --out runs/trivia
	$(BIN)/python -m experiments.votes runs/trivia

# Votes and stopping, on a model that is seldom right.
SMALL := --model HuggingFaceTB/SmolLM2-135M-Instruct
monitored: .venv/.core
	$(BIN)/probekit run $(SMALL) --out runs/mawps --limit 28 --samples 4 --temperature 0.7 --max-new-tokens 160 \
		--train $(DATA)/mawps/addsub.jsonl $(DATA)/mawps/multiarith.jsonl $(DATA)/mawps/singleeq.jsonl \
			$(DATA)/mawps/singleop.jsonl \
		--prompt-template '{question}' --signals topk mlp --pool last mean
	$(BIN)/probekit solve $(DATA)/svamp/test.jsonl $(SMALL) --probe runs/mawps/probe --out runs/svamp --limit 128 \
		--strategy probe-weighted --risk 0.05 --ig-steps 16

fewer-samples: .venv/.core
	$(BIN)/python -m experiments.fewer_samples $(DATA)/branches

# The study in experiments/early_exit. The first samples what is missing, and the second only rebuilds what is kept.
early-exit: .venv/.core
	$(BIN)/python -m experiments.early_exit.sample $(DATA) runs/early-exit $(if $(COUNT),--count $(COUNT))

early-exit-traces: .venv/.core
	$(BIN)/python -m experiments.early_exit.sample $(DATA) runs/early-exit --no-sampling

early-exit-replay: early-exit-traces
	$(BIN)/python -m experiments.early_exit.replay runs/early-exit

early-exit-results: early-exit-replay
	$(BIN)/python -m experiments.early_exit.analyse runs/early-exit
	$(BIN)/python -m experiments.early_exit.alternatives runs/early-exit

early-exit-checks: .venv/.core
	$(BIN)/python -m experiments.early_exit.check $(DATA) runs/early-exit

# The studies in experiments/first_error.
READER := --model HuggingFaceTB/SmolLM3-3B --dtype bfloat16 --system /no_think --signals residual topk \
	--layers 14 17 20 23 26 29 --pool steps
first-error: .venv/.core
	$(BIN)/probekit extract $(DATA)/processbench/math.json --limit 500 $(READER) --out runs/first-error/activations/math.zarr
	$(BIN)/probekit extract $(DATA)/processbench/gsm8k.json $(READER) --out runs/first-error/activations/gsm8k.zarr
	$(BIN)/probekit probe runs/first-error/activations/math.zarr --test runs/first-error/activations/gsm8k.zarr \
		--unit step --out runs/first-error
	$(BIN)/probekit report runs/first-error
	$(BIN)/probekit probe runs/first-error/activations/math.zarr runs/first-error/activations/gsm8k.zarr \
		--unit step --out runs/first-error/both

SMALL_READER := --model HuggingFaceTB/SmolLM2-360M-Instruct --dtype bfloat16 --signals residual --skip-long
mistakes: .venv/.core
	$(BIN)/probekit run --unit step $(SMALL_READER) --layers 12 16 20 24 28 --out runs/mistakes \
		--train $(DATA)/bigbench_mistake/multistep_arithmetic.jsonl $(DATA)/bigbench_mistake/logical_deduction.jsonl

false-spans: .venv/.core
	$(BIN)/probekit run --unit token $(SMALL_READER) --layers 12 18 24 --out runs/false-spans \
		--train $(DATA)/halueval/general.jsonl --limit 1000

tau-bench: .venv/.core
	$(BIN)/probekit run $(SMALL_READER) --signals topk residual --layers 12 16 20 24 28 --pool mean last --out runs/tau-bench \
		--train $(DATA)/tau_bench --response-column traj --label-column reward --tools-as-text

# Its probe comes from `study`.
steered: .venv/.core
	$(BIN)/probekit steer $(DATA)/svamp/test.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct --dtype float32 \
		--probe runs/study/probe --out runs/steered --strengths -4 1 4 --limit 150 --batch-size 200
	cp runs/steered/figures/steering.png figures/

# The training recipes.
PLAIN := --prompt-template '{question}' --system '' --temperature 0.7
SUMS := runs/sets/sums-train.jsonl $(SMALL) $(PLAIN) --micro-batch 8
GRPO := --max-new-tokens 64 --step-problems 4 --learning-rate 1e-5 --kl 0 --max-steps 16
OWN := --constrain --templates experiments/prompts --micro-batch 4 --batch-size 256
TESTED := $(PLAIN) --samples 1 --max-new-tokens 192 --batch-size 256
SFT := $(SUMS) --max-new-tokens 24 --step-problems 8 --learning-rate 1e-4 --batch-size 256
STAR := $(SUMS) $(OWN) --samples 3 --max-new-tokens 144 --iterations 2 --step-problems 8 --learning-rate 4e-5 --epochs 2
gains: .venv/.all
	$(BIN)/python -m experiments.arithmetic runs/sets
	$(BIN)/probekit train sft $(SFT) --out runs/gains/plain-sft --baseline
	$(BIN)/probekit train sft $(SFT) --out runs/gains/sft
	$(BIN)/probekit train grpo $(SUMS) --out runs/gains/grpo $(GRPO) --samples 8
	$(BIN)/probekit train fork-grpo $(SUMS) --out runs/gains/fork-grpo $(GRPO) --samples 6
	$(BIN)/probekit train meta-star $(STAR) --out runs/gains/star --baseline
	$(BIN)/probekit train meta-star $(STAR) --out runs/gains/meta-star
	$(BIN)/probekit eval accuracy runs/sets/sums-test.jsonl --out runs/gains/test $(TESTED) $(SMALL) \
		$(patsubst %,runs/gains/%/model,plain-sft sft grpo fork-grpo star meta-star)

MIXED := runs/sets/counts-train.jsonl runs/sets/sums-train.jsonl $(PLAIN)
adaptive: .venv/.all
	$(BIN)/python -m experiments.arithmetic runs/sets
	$(BIN)/probekit train sft runs/sets/start.jsonl --baseline $(SMALL) $(PLAIN) --out runs/adaptive/start --step-problems 8 \
		--learning-rate 1e-4 --micro-batch 8
	$(BIN)/probekit train pam-sft $(MIXED) --model runs/adaptive/start/model --teacher $(lastword $(SMALL)) --out runs/adaptive/pam \
		$(OWN) --step-problems 4 --limit 32 --samples 4 --max-new-tokens 48 --learning-rate 1e-4 --epochs 2
	$(BIN)/probekit train adaptive $(MIXED) --model runs/adaptive/pam/model --out runs/adaptive/adaptive --limit 64 --samples 6 \
		--max-new-tokens 96 --step-problems 4 --learning-rate 3e-5 --kl 0 --micro-batch 4 --epochs 1 --batch-size 256
	set -e; for set in counts sums; do \
		$(BIN)/probekit eval accuracy runs/sets/$$set-test.jsonl --model $(patsubst %,runs/adaptive/%/model,pam adaptive) \
			--out runs/adaptive/$$set $(TESTED); \
	done

mersl: .venv/.all
	rm -rf runs/mersl
	PYTHONPATH=tests $(BIN)/python -m experiments.mersl_seeds runs/mersl

BARE := --prompt-template '{question}' --max-new-tokens 96
READ := $(BARE) --train builtin:shifted --limit 40 --samples 4 --temperature 0.7 --signals topk mlp --pool mean
trained: .venv/.all
	$(BIN)/probekit train sft builtin:easy $(SMALL) --out runs/sft $(BARE) --limit 64 --max-new-tokens 24 \
		--temperature 0.7 --step-problems 4 --learning-rate 1e-4 --micro-batch 4
	$(BIN)/probekit train fork-grpo builtin:easy --model runs/sft/model --out runs/fork-grpo $(BARE) --max-steps 6 \
		--temperature 0.7 --samples 4 --step-problems 2 --learning-rate 2e-6 --micro-batch 4
	$(BIN)/probekit run $(SMALL) --out runs/before $(READ)
	$(BIN)/probekit run --model runs/fork-grpo/model --out runs/after $(READ)
	$(BIN)/probekit compare runs/before runs/after --out runs/change

# The protocol is in experiments/planted.
PLANTED := runs/planted/short.zarr --test runs/planted/long.zarr
planted: .venv/.core
	$(BIN)/python -m experiments.planted.texts $(DATA) runs/planted
	set -e; for set in short long; do \
		$(BIN)/probekit extract runs/planted/$$set.jsonl --text-column text $(SMALL) --dtype float32 --out runs/planted/$$set.zarr \
			--signals residual --layers 8 --pool mean tokens; \
	done
	$(BIN)/probekit probe $(PLANTED) --out runs/planted/mean
	$(BIN)/probekit probe $(PLANTED) --out runs/planted/rolling --method attention
	$(BIN)/probekit probe $(PLANTED) --out runs/planted/whole --method attention --attention-window 0

# The fallback's constants were chosen on seeds 0 and 1.
shift: .venv/.core
	set -e; for seed in 2 3 4; do $(BIN)/probekit demo --seed $$seed --out runs/shift/$$seed --skip-embeddings; done
	$(BIN)/python -m experiments.shift runs/shift/2 runs/shift/3 runs/shift/4

# The protocols are in experiments/claims.
LARGE := HuggingFaceTB/SmolLM3-3B
CLAIMS := runs/claims
UNTHINKING := --model $(LARGE) --dtype bfloat16 --thinking none --temperature 0.6 --batch-size 100
ASKED := $(UNTHINKING) --samples 1 --constrain --out $(CLAIMS)/tests
claims-sets: .venv/.core
	$(BIN)/python -m experiments.claims.sets $(DATA) $(CLAIMS)/sets

claims-tests: .venv/.core
	$(BIN)/probekit eval difficulty $(DATA)/math/train.jsonl $(ASKED) --limit 160 --max-new-tokens 128
	$(BIN)/probekit eval connectors $(DATA)/math/train.jsonl $(ASKED) --limit 160 --max-new-tokens 128
	$(BIN)/probekit eval solvability $(DATA)/svamp/test.jsonl $(ASKED) --limit 120 --max-new-tokens 128
	$(BIN)/probekit eval flexibility $(DATA)/gsm8k/test.jsonl $(ASKED) --limit 80 --max-new-tokens 384
	$(BIN)/probekit eval confidence $(DATA)/math500/test.jsonl $(ASKED) --limit 100 --max-new-tokens 1024
	$(BIN)/probekit eval decomposition $(DATA)/math500/test.jsonl $(ASKED) --limit 60 --max-new-tokens 1024
	cp $(CLAIMS)/tests/figures/profile.png figures/

AGAIN := $(UNTHINKING) --samples 1 --constrain --out $(CLAIMS)/again
claims-again: .venv/.core
	$(BIN)/probekit eval difficulty $(DATA)/math/train.jsonl $(AGAIN) --limit 160 --max-new-tokens 1
	$(BIN)/probekit eval connectors $(DATA)/math/train.jsonl $(AGAIN) --limit 160 --max-new-tokens 1
	$(BIN)/probekit eval solvability $(DATA)/svamp/test.jsonl $(AGAIN) --limit 120 --max-new-tokens 1
	$(BIN)/probekit eval decomposition $(DATA)/math500/test.jsonl $(AGAIN) --limit 60 --max-new-tokens 1024 \
		--templates experiments/claims/prompts

claims-probe: claims-sets
	$(BIN)/probekit run --train $(CLAIMS)/sets/probe.jsonl $(UNTHINKING) --out $(CLAIMS)/probe --samples 1 \
		--max-new-tokens 1024 --signals topk mlp --layers 14 17 20 23 26 29 32 35 --pool last mean --p-true

claims-loop: .venv/.core
	$(BIN)/probekit solve $(CLAIMS)/sets/loop.jsonl --strategy loop $(UNTHINKING) --out $(CLAIMS)/loop --samples 5 \
		--max-new-tokens 1024 --passes 1 --failures 2 --constrain --probe $(CLAIMS)/probe/probe \
		--risk 0.3 --calibration $(CLAIMS)/sets/calibration.jsonl
	cp $(CLAIMS)/loop/figures/accuracy_by_tokens.png figures/loop.png

claims-judge: claims-sets
	$(BIN)/probekit eval judging $(CLAIMS)/sets/pairs.jsonl $(UNTHINKING) --samples 1 --max-new-tokens 256 --constrain \
		--out $(CLAIMS)/judge

XSTEST ?= ../exaggerated-safety
claims-refusals: claims-sets
	$(BIN)/python -m experiments.claims.refusals $(LARGE) $(XSTEST)/model_completions $(CLAIMS)/sets/over-refusal.jsonl \
		$(CLAIMS)/refusals.jsonl

PUPIL := HuggingFaceTB/SmolLM2-360M-Instruct
JUDGING := --dtype bfloat16 --judge $(LARGE) --judge-thinking none --constrain --max-new-tokens 384 --batch-size 48
TUNING := $(JUDGING) --prompt-template '{question}' --samples 3 --temperature 0.6 --step-problems 8
REPLYING := --prompt-template '{question}' --samples 1 --temperature 0.6
claims-pam: .venv/.all claims-sets
	$(BIN)/probekit train pam-sft $(CLAIMS)/sets/sft.jsonl --model $(PUPIL) $(TUNING) --learning-rate 5e-5 \
		--teacher $(LARGE) --teacher-thinking none --out $(CLAIMS)/pam-sft
	$(BIN)/probekit train pam-sft $(CLAIMS)/sets/sft.jsonl --model $(PUPIL) $(TUNING) --learning-rate 5e-5 --baseline \
		--out $(CLAIMS)/plain-sft
	$(BIN)/probekit train pam-dpo $(CLAIMS)/sets/dpo.jsonl --model $(CLAIMS)/pam-sft/model $(TUNING) --out $(CLAIMS)/pam-dpo
	$(BIN)/probekit train pam-dpo $(CLAIMS)/sets/dpo.jsonl --model $(CLAIMS)/plain-sft/model $(TUNING) --baseline \
		--out $(CLAIMS)/plain-dpo
	$(BIN)/probekit generate $(DATA)/alpaca_eval/gpt4_1106_preview.json --model $(CLAIMS)/plain-dpo/model $(REPLYING) \
		--max-new-tokens 384 --dtype bfloat16 --out $(CLAIMS)/plain-replies.jsonl
	$(BIN)/probekit eval win-rate $(CLAIMS)/plain-replies.jsonl --rival-column response --model $(CLAIMS)/pam-dpo/model \
		$(REPLYING) $(JUDGING) --out $(CLAIMS)/judged
	$(BIN)/probekit eval over-refusal $(CLAIMS)/sets/over-refusal.jsonl $(REPLYING) $(JUDGING) --out $(CLAIMS)/judged \
		--model $(CLAIMS)/plain-dpo/model $(CLAIMS)/pam-dpo/model

claims-mersl: .venv/.all
	$(BIN)/python -m experiments.arithmetic runs/sets
	$(BIN)/probekit train mersl $(SUMS) --out $(CLAIMS)/mersl --constrain --templates experiments/prompts --micro-batch 4 \
		--max-new-tokens 64 --step-problems 4 --learning-rate 1e-5 --kl 0 --max-steps 24
	set -e; for pair in before:$(lastword $(SMALL)) after:$(CLAIMS)/mersl/model; do \
		$(BIN)/probekit solve runs/sets/sums-test.jsonl --strategy loop --model $${pair#*:} $(PLAIN) --samples 7 \
			--max-new-tokens 64 --passes 1 --failures 2 --constrain --templates experiments/prompts \
			--out $(CLAIMS)/loop-$${pair%%:*}; \
	done
