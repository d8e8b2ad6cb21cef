import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probekit.data.grading.answers import find_answer
from probekit.data.references import final_reference


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\boxed{3} no wait \boxed{4}", "4"),
        (r"The final answer is $3$. I hope so. Actually \boxed{5}", "5"),
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{1}{\sqrt{2}}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{\boxed{ 7 }}", "7"),
        (r"\boxed{6}, in \boxed{} as asked", "6"),
        (r"\boxed{6} or \boxed{\frac{1}{", "6"),
        (r"$\boxed 9$", "9"),
        ("9 * 2 = 18\n#### 18", "18"),
        ("2 + 2 = 4\nA: -1,200", "-1,200"),
        ("#### 1. Add them\n3 + 4 = 7", "7"),
        ("A: She starts with 3. Then she has 8.", "8"),
        ("The answer is 12. That took 3 steps.", "12"),
        ("The answer is 12 apples, not 13.", "12"),
        ("**Final Answer:**\n\n$$\\sqrt{2}$$", r"\sqrt{2}"),
        ("The answer is $x^2 + 1$.", "x^2 + 1"),
        ("The answer is 2x + 1.", "2x + 1"),
        ("Answer: Mrs. Hilt", "Mrs. Hilt"),
        ("The answer is 3 + 4 = 7.", "7"),
        ("<answer>42</answer>", "42"),
        ("So she has 9. The answer is correct.", "9"),
        ("So Joan has 27 shells left.", "27"),
        ("So Joan has 27 shells left", "27"),
        ("3 + 4 = 7", "7"),
        ("3 x 4 = 12", "12"),
        ("7", "7"),
        ("-7.5.", "-7.5"),
        ("She has 7 apples left after giving away 3.", "7"),
        ("After giving away 3, she has 7 apples.", "7"),
        ("After giving away 3 apples Mia has 7 apples.", "7"),
        ("She had 10 and now has 7.", "7"),
        ("There are 12 eggs in the 3 boxes.", "12"),
        ("Each of the 4 teams gets 3 players.", "3"),
        ("The sum of 3 and 4 is 7.", "7"),
        ("In 5 years, Ann will be 12 years old.", "12 years"),
        ("Ann has 3 + 4 = 7 apples.", "7"),
        ("Ann has 7 apples (3 + 4).", "7"),
        ("Ann has 7 apples, because 10 - 3 = 7.", "7"),
        ("Ann pays $12 for 3 tickets at $4 each.", "$12"),
        ("She will have 15 - 8 = €<<15-8=7>>7 left.", "7"),
        ("She keeps **5** of the 8.", "5"),
        (r"So the area is \( \frac{\pi}{2} \).", r"\frac{\pi}{2}"),
        ("So we get $2 + 3 = 5$.", "5"),
        ("Therefore, Ann has seven apples.", "seven"),
        ("She has 7 apples. I hope this helps! Let me know if you have 1 more question.", "7"),
        ("She has 7 apples. Would you like another example?", "7"),
        ("They meet at 8:15 p.m.", "8:15 p.m"),
        ("Omar needs to bake 14 more rolls to have 60 rolls altogether.", "14"),
        ("Omar needs 14 more rolls to have 60 rolls.", "14"),
        ("Omar must add 14 more rolls to have 60 rolls.", "14"),
        ("Omar must bake 14 rolls so that he has 60.", "14"),
        ("To have 60 rolls, Omar must bake 14 more.", "14"),
        ("Tom has 7 more apples than Ann, who has 3.", "7"),
        ("Tom has 7 apples, which is 4 more than Ann.", "7"),
        ("So it takes 5 hours to drive a road that is 300 miles long.", "5 hours"),
        ("It takes 3 painters 8 hours to finish.", "8 hours"),
        ("We add 3 and 4 to get 7.", "7"),
        ("So 3 bags of 4 add up to 12.", "12"),
        ("She has 3 bags of 4, which is 12 pears.", "12"),
        ("The 3 boys who came have 12 pears.", "12"),
        ("The cost of buying 3 pens to give away is $6.", "$6"),
        ("Tom has 7 more than Ann, who has 3, so together they have 13.", "13"),
        ("Here is the step-by-step answer:\n1. She has 16 eggs.\n2. She sells 9.\nSo she makes $18.", "$18"),
        ("Answer:\n1. She has 16 eggs. She makes $18.", "$18"),
        ("Answer: First, she has 16 - 3 - 4 = 9 eggs left. Then she earns $18.", "$18"),
        ("To find the answer: 16 - 3 - 4 = 9 eggs are sold. She earns 18.", "18"),
        ("### Final Answer\n\nAfter selling 9 eggs:\n\n**$18**", "$18"),
        ("Answer:\nStep 1: 16 - 7 = 9\nStep 2: 9 * 2 = 18", "18"),
        ("Answer: 18\n\nShe sells 9 eggs.", "18"),
        ("Answer: 1. That took 3 steps.", "1"),
        ("Answer: She makes $18.\nExplanation: she sells 9 eggs.", "$18"),
        ("So the side is 2\u03c0 cm.", "2\u03c0 cm"),
        ("So the side is 1 + 3\u221a2 cm.", "1 + 3\u221a2 cm"),
        ("So the side is 2x + 1 cm.", "2x + 1 cm"),
        ("So there are 2^10 ways.", "2^10"),
        (r"The solutions are $\boxed{-2}$ and $\boxed{3}$", "-2, 3"),
        (r"\(\boxed{1}\), \(\boxed{2}\), or \(\boxed{3}\)", "1 or 2 or 3"),
        (r"$x = \boxed{1} \text{ or } x = \boxed{2}$", "1 or 2"),
        (r"$x = \boxed{1}$ and $y = \boxed{2}$", "2"),
        (r"\boxed{5}, \boxed{5}", "5"),
        ("#### 18</s>", "18"),
        ("#### 18<|im_end|>\n<|endoftext|>", "18"),
        ("try x = 4 and then", None),
        ("Let's try x = 4", None),
        ("She has 7 apples. Next we add 3 +", None),
        ("She has 7 apples. Wait, that is wrong.", None),
        ("Ann has 3 pens and buys 4. How many does she have?", None),
        ("To find the total, we need to add 3 and 4.", None),
        ("1. Start with 3.\n2. Add 4 to get 7.\n3. That is the total.", "7"),
        ("The answer is", None),
        ("I cannot solve this.", None),
        ("", None),
    ],
)
def test_find_answer(text, expected):
    found = find_answer(text)
    assert (found and found.text) == expected


@pytest.mark.parametrize(
    "text",
    ["B", "(B)", "B) 12", "The answer is B.", "A car is faster, so option B fits.", "It must be (B) 12."],
)
def test_find_a_letter(text):
    assert find_answer(text, choices=("6", "12", "18")).text == "B"


PIECES = [
    r"\boxed{",
    "}",
    "{",
    "$",
    r"\(",
    r"\)",
    "answer is ",
    "####",
    "A:",
    "\n",
    ". ",
    "1",
    "=",
    " ",
    "so",
    "**",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_offsets_point_at_the_answer(text):
    found = find_answer(text)
    assert found is None or (found.text and text[found.start : found.end] == found.text)


@pytest.mark.parametrize(
    "piece", [*PIECES, "1,", "1 = ", r"\boxed{ ", "after ", "<<", "</s>", r"\boxed{1}, ", "2x+", "1 to be "]
)
@pytest.mark.heavy
def test_a_model_stuck_in_a_loop_costs_little(piece):
    start = time.process_time()
    find_answer(piece * 50_000 + "}" * 50_000 * ("{" in piece))
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 * 9 = <<2*9=18>>18\n#### 1,450,000", "1,450,000"),
        ("It is 18.\nA: 18", "18"),
        (r"First $\boxed{45}$, then $\boxed{75^\circ}.$", r"75^\circ"),
        (r"One root is $\boxed{1}$. Another root is $\boxed{4}$. So the third root is $\boxed{6}$.", "1, 4, 6"),
        (r"It is $\boxed{2}$ or $\boxed{5}$.", "2, 5"),
        (r"It is $\boxed{2}$. Counting again gives $\boxed{2}$.", "2"),
        (r"One is $\boxed{2}$. We could also take $\boxed{-2}$.", "-2"),
        ("\\[\n\\frac{63}{64}\n\\]", r"\frac{63}{64}"),
        ("43.0", "43"),
        ("9 (apples)", "9"),
        ("007", "007"),
        ("1/2", "1/2"),
        ("2 (x)", "2 (x)"),
        ("$1$ and $2$", "$1$ and $2$"),
    ],
)
def test_final_reference(text, expected):
    assert final_reference(text) == expected
