"""The terms that a page defines, if it uses them."""

import re

_TERMS = {
    ("Trace", r"traces?"): "One response to one problem, or one text.",
    ("Signal", r"signals?"): "A kind of value from inside the model, such as the output of a layer's MLP.",
    ("Pool", r"pools?"): (
        "The tokens that a signal is averaged over: the response's first few, its last, all of them (mean), the "
        "prompt's last, the final answer's, or the thinking's."
    ),
    ("Feature", r"features?"): "One signal, at one layer, with one pool.",
    ("Probe", r"probes?"): "A linear model that predicts a trace's label from one feature.",
    ("Stacked probe", r"stacked"): "One model over several probes, the token probabilities and the length.",
    ("AUC", r"AUCs?"): (
        "The chance that a trace of the class to be found scores above one of the other. 0.5 is chance, 1 is perfect, "
        "and 0 is perfectly inverted."
    ),
    ("Pooled AUC", r"pooled"): "It compares all traces, so knowing which problems are hard can be enough to raise it.",
    ("Within-problem AUC", r"within-problem"): "It compares only samples of the same problem.",
    ("In distribution", r"in.distribution"): (
        "On the training sets, each trace scored by a model that never saw its problem."
    ),
    ("Fold", r"folds?"): "One of five groups of problems, which are held out in turn.",
    ("Log-odds", r"log-odds"): "A score on a scale with no ends: 0 is a chance of one half, and +4 one of 0.98.",
    ("ECE", r"ECE|calibration error"): (
        "Expected calibration error: the mean gap between the predicted chance and the observed share, over ten bins. "
        "0 is perfect."
    ),
    ("Log loss", r"log loss"): "Minus the mean log of the chance that was given to what happened. Lower is better.",
    ("Brier score", r"Brier"): "The mean squared error of the predicted chance. Lower is better.",
    ("Spearman", r"Spearman"): "The correlation between the ranks of the labels and of the predictions. 0 is chance.",
    ("R²", r"R²"): "The share of the label's variance that is explained. Below 0 is worse than the set's own mean.",
    ("TF-IDF", r"TF-IDF"): "Counts of words, with the rare ones weighted up. It needs no model.",
    ("Surface facts", r"surface facts"): (
        "What needs no model: whether a response was cut off or gave no answer, its store, the prompt's length, and "
        "counts of words, lines, digits, capitals and copied words."
    ),
    ("Token confidence", r"token confidence"): (
        "Minus the mean log-probability of the 20 likeliest tokens. Higher is surer."
    ),
    ("IG", r"IG|Integrated Gradients"): "Integrated Gradients: how much each token adds to a later span's probability.",
    ("Logit lens", r"logit lens"): "The model's own output layer, applied to a vector from an earlier layer.",
    ("Cut off", r"cut.off"): "Said of a response that hit the token limit, or never finished thinking.",
    ("Oracle", r"oracle"): "A strategy that sees the reference answer, and so is only a ceiling.",
    ("Paired", r"paired"): "Taken problem by problem, which removes the luck of which problems were drawn.",
    ("Brackets", r"brackets|intervals?"): "95% intervals over problems.",
}


def terms_in(body: str) -> list[tuple[str, str]]:
    text = re.sub("<[^>]*>", " ", body)
    return [
        (term, meaning) for (term, form), meaning in _TERMS.items() if re.search(rf"\b(?:{form})(?!\w)", text, re.I)
    ]
