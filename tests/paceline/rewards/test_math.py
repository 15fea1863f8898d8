import pytest

from paceline.rewards import exact_reward, math_reward, regex_reward


def cases(*rows):
    """Each row is a completion, the answers that it gives, and answers that it does not give."""
    scored = [
        (completion, answer, score)
        for completion, right, wrong in rows
        for score, answers in ((1, right), (0, wrong))
        for answer in answers
    ]
    return pytest.mark.parametrize(
        ("completion", "answer", "score"), scored, ids=lambda value: str(value)[:40]
    )


@pytest.mark.parametrize("reward", [math_reward, exact_reward])
@cases(
    (r"<think>First \boxed{14}. No.</think> 16", ["16"], ["14"]),
    (r"<think>Is it \boxed{9}?</think><answer>11</answer>", ["11"], ["9"]),
    (r"[THINK]#### 9[/THINK] \boxed{11}", ["11", "<think>9?</think>11"], ["9"]),
    (r"So \boxed{9}?</think>11", ["11"], ["9"]),
    (r"<think>It is \boxed{9}", [], ["9"]),
    (r"<think>It is \boxed{9}</think>", [], ["9"]),
)
def test_only_what_follows_the_thinking_is_graded(reward, completion, answer, score):
    assert reward([completion], [answer]) == [score]


@pytest.mark.parametrize("reward", [math_reward, exact_reward])
def test_thinking_that_the_prompt_opened_must_close(reward):
    texts = [r"\boxed{9}", r"Hm.</think>\boxed{9}", r"\boxed{9}"]
    assert reward(texts, ["9"] * 3, begins_in_thinking=[True, True, False]) == [0, 1, 1]


def test_regex_sees_the_thinking():
    assert regex_reward(["<think>a</think>b"], "^<think>a") == [1]


@pytest.mark.parametrize("reward", [math_reward, exact_reward])
@cases(
    ("We have 3 and 9", [], ["9"]),
    ("Perhaps the answer is 9. Let me", [], ["9"]),
    (r"So \boxed{9", [], ["9"]),
    ("Begin.\n#### Step 9: add", [], ["9"]),
    (r"So \boxed{9}. To check, 4", ["9"], ["4"]),
    ("#### 9\nQuestion: 4", ["9"], ["4"]),
    ("<answer>9</answer> And", ["9"], []),
)
def test_a_cut_off_completion_must_have_marked_its_answer(reward, completion, answer, score):
    assert reward([completion], [answer], truncated=[True]) == [score]


@cases(
    ("The answer is 18. She earns that over 1 day.", ["18", "The answer is 18. In 1 day."], ["1"]),
    ("Answer: 34\nThat took 2 steps.", ["34"], ["2"]),
    ("Answer: 34 12", ["34"], ["12"]),
    ("Answer: 34 (17 + 17)", ["34"], ["17"]),
    ("**Answer:** 34 apples in 2 baskets", ["34"], ["2"]),
    ("**Final Answer**\n\n34\n\nIt took 2 steps.", ["34"], ["2"]),
    ("The answer is **$1,250.50** for 3 days, or $400 each.", ["1250.5"], ["3", "400"]),
    ("The answer is 18, 9 from each of 2 hens.", ["18"], ["9", "2"]),
    ("The answer is 18 because 9 + 8 = 17 is short.", ["18"], ["17"]),
    ("The answer is -4 degrees at 6 pm.", ["-4"], ["4", "6"]),
    ("The answer is \u20134.", ["-4", "\u22124", "\u20134"], ["4"]),
    ("The answer is 25% of all 80.", ["25"], ["80"]),
    ("The answer is 9 * 2 = 18. That is 1 day.", ["18"], ["9", "1"]),
    ("The answer is 9 eggs * $2 = $18.", ["18"], ["9"]),
    ("The answer is x = 5, for 2 reasons.", ["5"], ["2"]),
    ("The answer is 18! It took 2 steps.", ["18"], ["2"]),
    (r"The answer is \$32,\!348.", ["32348"], ["32"]),
    ("The answer is 2 1/2.", ["2.5"], ["2"]),
    ("The answer is that she makes $18. It takes 1 day.", ["18"], ["1"]),
    ("The answer is 5. No, the answer is 7. I hope this answer is worth it.", ["7"], ["5"]),
    ("The answer is not 5. We get 7.", ["7"], ["5"]),
    ("The answer is 18 or 19.", [], ["18", "19"]),
    ("The answer is 3, 4.", ["4, 3"], ["3", "4"]),
    ("Answer: Janet has 16 eggs. She sells 9, which makes 18.", ["18"], ["16"]),
    ("Answer: 16 - 7 = 9 eggs.\n9 * 2 = 18", ["18"], ["16", "9"]),
    ("Answer:\n1. She has 9.\n2. That makes 18.", ["18"], ["1"]),
    ("A: 3 boxes hold 12 each. That makes 36.", ["36"], ["3"]),
    (r"The answer is $\frac{1}{2}$, not $\frac{1}{3}$.", [r"\frac12", "0.5"], [r"\frac13", "1"]),
    ("The answer is:\n\\[\n2\\sqrt{2}\n\\]\nWe used 3 steps.", [r"\sqrt{8}"], ["2", "3"]),
    (r"The answer is \(2 xy\) for all 3.", ["2yx"], ["3"]),
    (r"The answer is $90^\circ$. It has 4 sides.", ["90"], ["4"]),
    ("The answer is (1, 2). It took 3 steps.", ["(1,2)"], ["(2,1)"]),
    ("The answer is New York, as it has 5 boroughs.", ["new york"], ["York"]),
    ("The answer is Evelyn. She ran 3 laps.", [r"\text{Evelyn}"], ["Carla"]),
    ("<answer>The answer is 18 over 1 day</answer>", ["18"], ["1"]),
    ("#### She makes 18 in 1 day", ["18"], ["1"]),
    (r"\boxed{7}. The answer is 7 less than 14.", ["7"], ["14"]),
)
def test_a_stated_answer_wins_over_later_numbers(completion, answer, score):
    assert math_reward([completion], [answer]) == [score]


@cases(
    (r"\boxed{2.5 \times 10^{8}}", ["2.5e8", "2.5E+08", 2.5e8, "250000000"], ["2.5e7", "8"]),
    (r"\boxed{6000}", ["6e3"], ["7e3", "6"]),
    ("The answer is 4e-2", ["0.04", r"\frac{1}{25}"], ["2", "4", "-2"]),
    ("It comes to 3.0 x 10^8 m/s.", ["3e8"], ["8", "3"]),
    (r"\boxed{1.6e-19 \text{ C}}", [r"16 \cdot 10^{-20}"], ["1.7e-19", "0"]),
    (r"\boxed{(1e3, 2e-3)}", ["(1000, 0.002)"], ["(1000, 0.003)"]),
    (r"\boxed{2e-1}", ["0.2", "2e - 1"], ["2"]),
    (r"\boxed{1e999999999}", [], ["1"]),
    (r"\boxed{10{,}000}", ["1e4", r"10,\!000"], ["10"]),
)
def test_e_notation_is_a_number(completion, answer, score):
    assert math_reward([completion], [answer]) == [score]


@cases(
    (r"\boxed{\frac{1}{2^{70}}}", ["2^{-70}", "1/2^70"], [r"\frac{1}{2^{71}}", "0", "0.0"]),
    ("It is 1/2^70", [r"\frac{1}{2^{70}}"], ["1/2^71"]),
    (r"\boxed{3.2 \times 10^{-20}}", ["3.2e-20"], [r"8.7 \times 10^{-27}", "3.20001e-20"]),
    (r"\boxed{0.0000001}", [r"\frac{1}{10^7}"], [r"\frac{1}{10^8}"]),
    (r"\boxed{(1, 2^{-70})}", [r"(1, \frac{1}{2^{70}})"], ["(1, 2^{-71})"]),
    (r"\boxed{\frac{x}{2^{70}}}", ["2^{-70} x"], [r"\frac{x}{2^{71}}"]),
    (r"\boxed{1 - 2^{-70}}", [r"\frac{2^{70} - 1}{2^{70}}"], ["1 - 2^{-71}"]),
    (r"\boxed{e^{-100}}", [r"\frac{1}{e^{100}}"], ["e^{-101}"]),
    (r"\boxed{\frac{1}{2004!}}", ["(2004!)^{-1}"], [r"\frac{1}{2006!}"]),
    (r"\boxed{0.333333}", [r"\frac{1}{3}"], []),
    (r"\boxed{0.003333}", [r"\frac{1}{300}"], []),
    (r"\boxed{0.00000001\pi}", [r"\frac{\pi}{10^8}"], [r"\frac{\pi}{10^9}"]),
    (r"\boxed{\sqrt{8} - 2\sqrt{2}}", ["0"], []),
    (r"\boxed{\begin{pmatrix} 2^{-70} \\ 0 \end{pmatrix}}", [], [
        r"\begin{pmatrix} 2^{-71} \\ 0 \end{pmatrix}"
    ]),
)  # fmt: skip
def test_tiny_values_are_told_apart(completion, answer, score):
    assert math_reward([completion], [answer]) == [score]


@cases(
    (r"\boxed{\textbf{(B)}\ 12}", ["B", "(B)", r"\text{(B)}", "12"], ["C", "13", "(C) 12"]),
    (r"\boxed{\textbf{(C) }\frac{1}{2}}", ["C", "0.5"], ["B"]),
    (r"\boxed{\mathrm{(E)}\ \text{none of these}}", ["E"], ["A"]),
    (r"\boxed{B}", ["B", r"\textbf{(B)}\ 12"], ["A", "12"]),
    (r"\boxed{12}", [r"\textbf{(B)}\ 12"], ["B"]),
    (r"\boxed{\text{D. Paris}}", ["D", "Paris"], ["A"]),
    (r"\boxed{b}", ["B"], ["A"]),
    (r"\boxed{(A) \text{ or } (B)}", [], ["A", "B"]),
    (r"\boxed{A, B}", [], ["A", "B"]),
    (r"\boxed{A + 1}", ["1 + A"], ["A"]),
    ("The answer is (B) 12. Option C gives 13.", ["B", "12"], ["C", "13"]),
    ("The answer is B because A is odd.", ["B"], ["A"]),
    ("The correct answer is option C.", ["C"], ["A"]),
    ("Answer: **D**", ["D"], ["A"]),
    ("B", ["B"], ["A"]),
)
def test_a_choice_answers_by_its_letter_or_its_value(completion, answer, score):
    assert math_reward([completion], [answer]) == [score]


@cases(
    (r"\boxed{\frac{1}{2}}", [[r"$\frac{1}{2}$"], [0.5], ["0.5", "1/2"]], [["2"], []]),
    (r"\boxed{3, 2}", [["$2$", "$3$"], ["$2,3$"], ["$2$, $3$"], [2, 3]], [["2"], ["2", "4"]]),
    (r"\boxed{2} and \boxed{3}", [["2", "3"]], [["1", "3"]]),
    (r"\boxed{2}", [["$n=2$"]], [["2", "3"]]),
    (r"\boxed{[1, 2]}", [[1, 2]], [[1, 3]]),
    ("The answer is 18. That is 1 day.", [["18"]], [["1"]]),
)
def test_a_list_holds_the_parts_of_an_answer(completion, answer, score):
    assert math_reward([completion], [answer]) == [score]


@cases(
    ("NYC", [["NYC"], ["New York", "NYC"]], [["Paris"], []]),
    ("[1, 2]", [[1, 2]], [[2, 1]]),
    ("1", [[1]], [[1, 2]]),
)
def test_exact_takes_any_text_of_a_list(completion, answer, score):
    assert exact_reward([completion], [answer]) == [score]


@pytest.mark.parametrize("filler", ["answer is ", "1,111", r"\boxed{", "$ (", " ", "*", "9e9"])
def test_a_long_completion_is_graded_by_its_end(filler):
    completion = filler * (200_000 // len(filler)) + "\nThe answer is 7. That is 1 day."
    assert math_reward([completion], ["7"]) == [1]
