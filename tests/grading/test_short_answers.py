"""Answers in words: accepted ones are found within a sentence, and look-alikes are never called right."""

import time

import pytest

from probekit.data.grading.grader import grade_traces
from probekit.data.grading.groups import group_answers
from probekit.data.grading.rules import RuleGrader, read_answer
from probekit.data.traces import Trace

CAPITAL = "What is the capital of France?"


def trace(accepted, reply, question=CAPITAL, **fields):
    first, *others = [accepted] if isinstance(accepted, str) else accepted
    return Trace("t", "p", question, reply, first, extra={"aliases": others}, **fields)


def label(*arguments, **fields):
    return next(grade_traces([trace(*arguments, **fields)], RuleGrader())).correct


@pytest.mark.parametrize(
    ("accepted", "reply", "question"),
    [
        ("Paris", "paris", CAPITAL),
        ("Paris", "The capital of France is Paris.", CAPITAL),
        ("Paris", "It's **Paris**!", CAPITAL),
        ("Paris", "Paris, France", CAPITAL),
        ("Paris", "Paris is the capital and largest city of France.", CAPITAL),
        ("Paris", "The capital is Paris, not Lyon.", CAPITAL),
        ("Paris", "It is not Lyon but Paris.", CAPITAL),
        ("Paris", "Sure! The capital is Paris. It has 2 million people, and is larger than Lyon.", CAPITAL),
        ("Paris", "Let me think. Lyon is big. So it must be Paris.", CAPITAL),
        ("Paris", "Lyon. Wait, it is Paris.", CAPITAL),
        ("Paris", '{"why": "Lyon is not.", "answer": "Paris"}', CAPITAL),
        ("Paris", "Die Hauptstadt ist Paris.", "Was ist die Hauptstadt von Frankreich?"),
        ("巴黎", "法国的首都是巴黎。", "法国的首都是哪里？"),
        ("Москва", "Столица России — Москва.", "Какая столица России?"),
        (["Tungsten", "Wolfram"], "That metal is wolfram.", "Which metal has the symbol W?"),
        (["1921", "1923"], "It opened on 4 May 1923.", "In which year did the bridge open?"),
        ("8 November 1968", "It came out on November 8th, 1968.", "When did it come out?"),
        (["4", "four", "a quartet"], "They are a quartet.", "How many are there?"),
        ("Onion", "They are types of onions.", "Red and spring are types of which vegetable?"),
        ("antelope", "A dik-dik is an antelope found in Africa.", "What is a dik-dik?"),
        ("Zoë Saldaña", "Zoe Saldana", "Who played her?"),
        ("Shakespeare", "It was written by William Shakespeare.", "Who wrote Hamlet?"),
        ("Richard Nixon", "Nixon", "Who resigned in 1974?"),
        ("John F. Kennedy", "It was John F. Kennedy.", "Who was shot in Dallas?"),
        ("A. A. Milne", "A.A. Milne wrote it.", "Who wrote it?"),
        ("Edward I", "I think it was Edward I.", "Who was king?"),
        ("adenosine diphosphate (ADP)", "It forms adenosine diphosphate.", "What forms?"),
        ("between 1881 and 1885", "Between 1881 and 1885.", "When was it built?"),
        ("2 and 3", "2 and 3", "What are the roots?"),
        (["ten", "10"], "It has 10 seasons. It aired from 1994 to 2004.", "How many seasons has it?"),
        ("10", "It has ten seasons, with a total of 236 episodes.", "How many seasons has it?"),
        ("11", "Eleven.", "How many play in a side?"),
        ("1912", "It sank on April 15, 1912.", "The ship sank in?"),
        ("2030", "We add 30 years to the birth year. This gives 2030.", "In what year will he be 30?"),
        ("Mrs. Hilt", "5 is more than 3. Mrs. Hilt read 2 more books.", "She read 5, and Bo 3. Who read more?"),
        ("Evelyn", "Carla ran 3 m/s. Evelyn ran 4 m/s. Evelyn was fastest.", "They ran 30 m. Who was fastest?"),
        ("Fe", "Fe", "What is iron's symbol?"),
        ("K", "The symbol is K.", "What is potassium's symbol?"),
        ("H2O", "The formula of water is H2O.", "What is water's formula?"),
        ("Dr. No", "The first film was Dr. No.", "Which film was first?"),
        ("Paris", "Paris\n\nQ: Capital of Spain?\nA: Madrid", CAPITAL),
        ("Paris", "Thanks for asking! It's Paris.", CAPITAL),
        ("Paris", "That's a tricky one. Paris.", CAPITAL),
        ("July 4, 1776", "Jul 4, 1776", "When was it?"),
        ("July 4, 1776", "1776-07-04", "When was it?"),
        ("December 1972", "The last landing was on Dec. 14, 1972.", "When was it?"),
        ("서울", "한국의 수도는 서울입니다.", "한국의 수도는?"),
        ("Paris", "The capital of France is Paris. Enjoy!", CAPITAL),
        ("Titanic", "It was the Titanic. Some 700 lived.", "In 1912 a ship sank. What was its name?"),
        ("2\u03c0", "It is 2\u03c0 long.", "How long is the unit circle?"),
        ("Everest", "Mount Everest", "What is the highest peak?"),
        ("The Beatles", "Beatles", "Which band was it?"),
        ("U2", "The band is U2.", "Which band was it?"),
        ("U.S.A.", "the USA", "Which country is it?"),
        ("Vitamin A", "It lacks vitamin A.", "What does the diet lack?"),
        (["Ann Lee", "Bo Chen"], "Ann Lee and Bo Chen", "Who wrote it?"),
        ("Paris", "Paris is larger than Lyon.", "Which is larger, Paris or Lyon?"),
        ("yes", "True.", "Is it so?"),
    ],
)
def test_an_accepted_answer_is_right(accepted, reply, question):
    assert label(accepted, reply, question) is True


@pytest.mark.parametrize(
    ("accepted", "reply", "question"),
    [
        ("Paris", "Paris Hilton", CAPITAL),
        ("Paris", "paris hilton", CAPITAL),
        ("Paris", "The answer is Paris Hilton.", CAPITAL),
        ("Paris", "Paris is not the capital; Lyon is.", CAPITAL),
        ("Paris", "Paris isn't the capital.", CAPITAL),
        ("Paris", "Not Paris.", CAPITAL),
        ("Paris", "I don't think it is Paris.", CAPITAL),
        ("Paris", "It is Lyon rather than Paris.", CAPITAL),
        ("Paris", "Paris or Lyon", CAPITAL),
        ("Paris", "Paris, Lyon, Nice, Lille", CAPITAL),
        ("Paris", "Paris? No.", CAPITAL),
        ("Paris", "It is Lyon, which is south of Paris.", CAPITAL),
        ("Paris", "Paris is big, but the capital is Lyon.", CAPITAL),
        ("Paris", "The capital is Lyon. Paris is larger.", CAPITAL),
        ("Paris", "Paris. Actually, it is Lyon.", CAPITAL),
        ("Paris", "Paris ist nicht die Hauptstadt.", "Was ist die Hauptstadt von Frankreich?"),
        ("巴黎", "首都不是巴黎。", "法国的首都是哪里？"),
        ("Paris", "Lyon is larger than Paris.", "Which is larger, Paris or Lyon?"),
        ("Paris", "Of Paris and Lyon, the larger is Lyon.", "Which is larger, Paris or Lyon?"),
        ("north", r"\boxed{north east}", "Which way?"),
        ("east", "It points north-east.", "Which way?"),
        ("Virginia", "It is in West Virginia.", "Where is it?"),
        ("York", "New York", "Where is it?"),
        ("horse", "sea horse", "What is it?"),
        ("Henry", "Henry VIII", "Who was king?"),
        ("Edward III", "It was Edward I.", "Who was king?"),
        ("270", "An adult has 206 bones. Babies have about 270.", "How many bones has an adult?"),
        (["John Adams", "Adams"], "Samuel Adams", "Who was the second president?"),
        ("Martin Luther", "Martin Luther King", "Who wrote it?"),
        ("Paris", "I don't think that the old and lovely capital city of France is Paris.", CAPITAL),
        ("Paris", "The capital is no longer Paris.", CAPITAL),
        ("Paris", "I doubt it's Paris.", CAPITAL),
        ("Paris", "It used to be Paris; now it is Lyon.", CAPITAL),
        ("Paris", "Lyon replaced Paris as the capital.", CAPITAL),
        ("Paris", "Lyon is the capital, and Paris is the largest city.", CAPITAL),
        ("Madrid", "Paris\n\nQ: Capital of Spain?\nA: Madrid", CAPITAL),
        ("1945", "It began in 1939 and ended in 1945.", "When did it start?"),
        ("京都", "東京都です。", "首都はどこですか？"),
        ("Apollo", "Apollo 11", "What is it called?"),
        ("Vitamin A", "Vitamin C", "What does the diet lack?"),
        ("5 December", "5 March", "When is it?"),
        ("1923", "Either 1921 or 1923.", "When did it open?"),
        ("no", "There is no doubt that she can.", "Can she?"),
        (["Antelope", "Dik-dik"], "A dik-dik is a bird.", "What is a dik-dik?"),
    ],
)
def test_a_look_alike_is_never_right(accepted, reply, question):
    assert label(accepted, reply, question) is not True


@pytest.mark.parametrize(
    "reply", ["Lyon", "The capital of France is Lyon.", "I do not know.", "Parisian", "A. W. Lyon", ""]
)
def test_another_answer_is_wrong_and_not_null(reply):
    assert label("Paris", reply) is False


def test_votes_group_the_ways_of_saying_one_answer():
    paris = ["Paris", "paris.", "The capital of France is Paris.", "It's Paris, of course.", "Paris is the capital."]
    others = ["Paris Hilton", "The capital is not Paris.", "The capital of France is Lyon.", "Lyon", "Nice", "Lille"]
    for reference in ("Paris", "Rome"):  # its value has no say
        groups = group_answers([read_answer(trace(reference, reply)) for reply in paris + others])
        assert groups == [0] * 5 + [1, 2, 3, 3, 4, 5]


GASES = ("iron", "neon", "rock salt", "salt")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("The answer is the noble one.\n\nB", True),
        ("B) neon\n\nIt glows at 27 degrees, unlike iron.", True),
        ("Antwort: B", True),
        ("答案是B。", True),
        ('{"answer": "B"}', True),
        ("The correct option is B. Option A is a metal.", True),
        ("Option B is correct. Option A is wrong.", True),
        ("(b)", True),
        ("I'd go with B.", True),
        ("It is not (B).", False),
        ("2", None),
        ("Only neon is a gas.", True),
        ("The answer is neon.", True),
        ("It is rock salt.", False),
        ("I cannot say.", False),
        ("Iron and neon are both elements.", False),
    ],
)
def test_a_choice_by_its_letter_or_its_text(reply, expected):
    assert label("B", reply, "Which is a gas?", choices=GASES) is expected


def test_options_within_the_question_link_letters_and_texts():
    question = "Which is a gas?\nA. iron\nB. neon"
    assert [label("B", "It is neon.", question), label("neon", "Answer: B", question)] == [True, True]
    assert [label("B", "It is iron.", question), label("neon", "Answer: A", question)] == [False, False]
    assert label("neon", "Answer: B", "Which is a gas?") is None


@pytest.mark.parametrize(
    "piece", ["Paris ", "not ", "A. ", "是", '{"answer": "', "1 000 ", "Antwort: ", "十", "Paris, "]
)
@pytest.mark.parametrize("accepted", ["Paris", "12", "B"])
@pytest.mark.heavy
def test_a_model_stuck_in_a_loop_costs_little(piece, accepted):
    label("12", "x")  # starts the verifier
    start = time.process_time()
    label(accepted, piece * 50_000)
    assert time.process_time() - start < 1.5


@pytest.mark.parametrize(
    "echo", ["The final answer is \\boxed{}.", "Answer: $\\boxed{ }$", "\\boxed{}", "The answer is inside \\boxed{}."]
)
def test_an_empty_box_is_no_answer_and_hides_none(echo):
    for reference, before in (("5", "Final Answer: There are 5 more storks."), ("Paris", "It is Paris.")):
        assert read_answer(trace(reference, echo)) is None
        assert label(reference, f"{before}\n\n{echo}") is True


def test_regrading_drops_what_an_earlier_judge_said():
    judged = Trace("t", "p", "?", "5", "5", correct=False, grade_reason="judge", extra={"judge_probability": 0.02})
    (again,) = grade_traces([judged], RuleGrader())
    assert again.correct and "judge_probability" not in again.extra
