"""The gates. Each module has `measure(trial)`, which yields records, and `judge(case)`, which yields gates."""

from linearard_dist.evaluation.gates import benchmarks, chat, needles, qa, short, tail

MEASURES = {"short": short, "tail": tail, "needles": needles, "qa": qa, "chat": chat, "lm_eval": benchmarks}
