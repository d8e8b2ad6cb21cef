"""The commands in the order of `--help`, each with the options that most users need, beside those that it requires."""

_SAMPLING = "limit samples max_new_tokens temperature"
USUAL = {
    "demo": "out seed skip_embeddings",
    "run": f"test {_SAMPLING} prompt_template signals engine dry_run",
    "generate": f"{_SAMPLING} top_p prompt_template question_column engine server",
    "grade": "grader tolerance judge question_column answer_column response_column",
    "extract": "out signals layers pool limit question_column response_column device dtype dry_run",
    "info": "",
    "verify": "",
    "export": "",
    "probe": "test signals layers pool labels label_column unit method model early_exit",
    "report": "skip_embeddings",
    "compare": "seed",
    "recalibrate": "labels label_column risk",
    "monitor": "prompt prompts samples max_new_tokens temperature stop engine device",
    "score": "question_column response_column limit transfer device dry_run",
    "solve": f"strategy probe {_SAMPLING} stop risk engine",
    "steer": f"strengths ablate {_SAMPLING} device dry_run",
    "serve": "host port api_key stop thresholds max_new_tokens batch_size engine device",
    "eval": f"{_SAMPLING} judge constrain engine dry_run",
    "train": "lora limit epochs max_steps learning_rate max_new_tokens baseline dry_run",
    "templates": "",
    "doctor": "lengths random_weights device dtype",
}
