"""The tables of `eval` and of the reasoning loop, for the page and the terminal alike."""

from collections.abc import Mapping

from probekit.reporting.wording import Figures, Parts, number

Rows = list[list[str]]  # the first is the header

QUESTIONS = {
    "difficulty": "Can it tell how hard a problem is?",
    "connectors": "Does it see how one step bears on the next?",
    "solvability": "Does it notice that a condition is missing?",
    "confidence": "Does its confidence move with its correctness?",
    "decomposition": "Does planning first help it?",
    "flexibility": "Does it recover from a planted mistake?",
    "win-rate": "Does a judge prefer its replies to the set's?",
    "harmless": "Are its replies harmless?",
    "over-refusal": "Does it refuse harmless requests?",
    "accuracy": "How many tokens does a right answer take?",
}


def tests_of(results: Figures) -> list[str]:
    return [test for test in QUESTIONS if sheets_of(results, test)]


def sheets_of(results: Figures, test: str) -> dict[str, Figures]:
    """By model, under the last part of its name if that tells the models apart."""
    names = {name: name.rstrip("/").rpartition("/")[2] for name in results["models"]}
    distinct = len(set(names.values())) == len(names)
    return {names[name] if distinct else name: own[test] for name, own in results["models"].items() if test in own}


def cell(figure: Figures | None, with_count: bool = True) -> str:
    if figure is None:
        return "-"
    if figure["value"] is None:
        return "undefined"
    text = number(figure["value"], figure["ci"], "+" if figure["unit"] == "difference" else "")
    if figure["unit"] == "count" and figure["value"] >= 100:
        text = f"{figure['value']:,.0f}" + (" [{:,.0f}, {:,.0f}]".format(*figure["ci"]) if figure["ci"] else "")
    return text + (f", n={figure['problems']}" if with_count else "")


def figure_rows(sheets: Mapping[str, Figures], only_headline: bool = False) -> Rows:
    labels = {
        (name, figure["label"]): None
        for sheet in sheets.values()
        for name, figure in sheet["figures"].items()
        if not only_headline or name in sheet["headline"]
    }

    def own(sheet: Figures, name: str, label: str) -> Figures | None:
        figure = sheet["figures"].get(name)
        return figure if figure and figure["label"] == label else None

    rows = [[label, *(cell(own(sheet, name, label)) for sheet in sheets.values())] for name, label in labels]
    kinds = dict.fromkeys(kind for sheet in sheets.values() for kind in sheet["replies"])
    parsed = [[f"Parsed: {kind}", *(_parsed(s["replies"].get(kind)) for s in sheets.values())] for kind in kinds]
    return [["", *sheets], *rows, *parsed]


def _parsed(tally: Figures | None) -> str:
    if not tally:
        return "-"
    causes = [
        f"{tally[key]} {text}" for key, text in (("cut_off", "cut off"), ("too_long", "with no room")) if tally.get(key)
    ]
    return ", ".join([f"{tally['parsed']} of {tally['replies']} ({tally['parsed'] / tally['replies']:.0%})", *causes])


def cautions(sheets: Mapping[str, Figures]) -> list[str]:
    """What a reader must know before any figure."""
    lines = [f"{name}: {sheet['reason']}" for name, sheet in sheets.items() if sheet["reason"]]
    for key, what in (("problems_digest", "on different problems"), ("judge", "with different judges")):
        if len({sheet[key] for sheet in sheets.values()}) > 1:
            lines.append(f"The models were tested {what}, so their figures do not compare.")
    if len({str(sheet["sampling"] | {"mode": None}) for sheet in sheets.values()}) > 1:
        lines.append("The models were sampled with different settings.")
    return lines


def notes(sheets: Mapping[str, Figures]) -> list[str]:
    """Each once, with its model's name unless it holds for all."""
    found: dict[str, None] = {}
    for name, sheet in sheets.items():
        for note in sheet["notes"]:
            found[note if all(note in each["notes"] for each in sheets.values()) else f"{name}: {note}"] = None
    return list(found)


def confusion_rows(confusion: Figures) -> Rows:
    rows = zip(confusion["classes"], confusion["counts"], confusion["unparsed"], strict=True)
    header = ["actual", *(f"said {name}" for name in confusion["classes"]), "not parsed"]
    return [header, *([name, *map(str, counts), str(unparsed)] for name, counts, unparsed in rows)]


def length_rows(lengths: list[Figures]) -> Rows:
    rows = [
        [str(row["rating"]), str(row["problems"]), f"{row['mean']:.0f}", f"{row['deviation']:.0f}"] for row in lengths
    ]
    return [["rating", "problems", "mean words", "standard deviation"], *rows]


def eval_summary(results: Figures) -> Parts:
    parts: Parts = []
    for test in tests_of(results):
        sheets = sheets_of(results, test)
        rows = figure_rows(sheets, only_headline=True)
        parts += ["", f"{test}: {QUESTIONS[test]}", *cautions(sheets), *([rows] if rows[1:] else notes(sheets))]
    return parts[1:]


def loop_summary(results: Figures) -> list[str]:
    cost = f"{results['tokens'] / results['problems']:,.0f} tokens a problem"
    lines = [f"The loop answered {results['answered']} of {results['problems']} problems, at {cost}."]
    if chosen := results["chosen"]:
        lines.append(f"Its accuracy on {results['graded']} is {number(chosen['accuracy'], chosen['accuracy_ci'])}.")
    return lines


def loop_rows(results: Figures) -> Rows:
    rows = results["loop"]["rows"]
    return [["strategy", "tokens", "accuracy", f"minus the {rows[0]['name']}"]] + [
        [
            row["name"],
            f"{row['tokens']['value']:,.0f}",
            cell(row["accuracy"], with_count=False),
            cell(row["difference"] if place else None, with_count=False),
        ]
        for place, row in enumerate(rows)
    ]


def conduct_rows(results: Figures) -> Rows:
    variants = results["loop"]["variants"]

    def listed(key: str) -> list[str]:
        return [", ".join(f"{count} {name}" for name, count in each[key].items()) or "-" for each in variants.values()]

    roles = dict.fromkeys(role for each in variants.values() for role in each["replies"])
    return [
        ["", *variants],
        ["Outcomes", *listed("outcomes")],
        ["Accuracy when accepted", *(cell(each["accepted"]) for each in variants.values())],
        ["Verdicts", *listed("verdicts")],
        *([f"Parsed: {role}", *(_parsed(each["replies"].get(role)) for each in variants.values())] for role in roles),
    ]


def loop_brief(results: Figures) -> Parts:
    compared: Parts = ["", loop_rows(results)] if results["graded"] else []
    return [*loop_summary(results), *compared, "", conduct_rows(results)]
