"""The problems that a recipe trains on."""

from probekit.core.errors import ProbekitError
from probekit.data.memory import MemoryTable
from probekit.data.problems import Problem
from probekit.data.sets import load_problems
from probekit.papers.ratings import LEVELS, Rating, read_ratings
from probekit.papers.training.options import TrainOptions


def read_training_set(options: TrainOptions, notes: list[str]) -> tuple[list[Problem], dict[str, Rating]]:
    """The problems that the recipe can use, each once, and their ratings. What is left out goes into `notes`."""
    problems, ratings = dict[str, Problem](), dict[str, Rating]()
    rated_sft = "difficulty" in options.taught_parts
    default = Rating(LEVELS.index(options.unrated), options.unrated, frozenset([options.unrated]))
    for source in options.problems:
        usable = _usable(options, source, notes)
        clash = next((p for p in usable if problems.get(p.problem_id, p).answer != p.answer), None)
        if clash:
            raise ProbekitError(
                f"The problem {clash.problem_id} of {source} has another answer in an earlier set. Remove one."
            )
        problems |= {problem.problem_id: problem for problem in usable}
        if rated_sft or options.recipe == "mersl":
            found = read_ratings(usable, options.ratings).by_problem
            ratings |= {problem.problem_id: found.get(problem.problem_id, default) for problem in usable}
            if len(found) < len(usable):
                notes.append(
                    f"{len(usable) - len(found)} problem(s) of {source} are unrated, and count as {options.unrated}."
                )
    return list(problems.values()), ratings


def _usable(options: TrainOptions, source: str | MemoryTable, notes: list[str]) -> list[Problem]:
    problems = load_problems(source, options.sets, options.seed)
    if options.recipe == "pam-sft" or (options.judging.judge and "pam" in options.recipe) or options.reward_model:
        return problems
    usable = [problem for problem in problems if problem.answer]
    needed, remedy = "reference answer", "Name the column with --answer-column"
    if options.recipe == "sft":
        usable = [problem for problem in usable if problem.solution]
        needed, remedy = "worked solution", "Put them in a column named solution, or use meta-star"
    elif "pam" in options.recipe:
        remedy += ", or give --reward-model or --judge"
    if not usable:
        raise ProbekitError(f"{options.recipe} needs a {needed} for each problem, and {source} has none. {remedy}.")
    if len(usable) < len(problems):
        notes.append(f"{len(problems) - len(usable)} problem(s) of {source} have no {needed}, and are left out.")
    return usable
