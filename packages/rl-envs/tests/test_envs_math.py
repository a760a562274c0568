# ruff: noqa: RUF001

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from envs_models import row

from rl_envs import InputError, Task

MARKS = [
    *("{}", "${}$", "**{}**", r"\boxed{{{}}}", r"So $\boxed{{{}}}$.", "<answer>{}</answer>"),
    *("Answer: {}", "Try 77.\n**Answer:** ${}$", "Try 77.\n#### {}", "The answer is {}."),
    *(r"The final answer is \({}\). I hope that 1 try is enough.", "Answer:\n\\[\n{}\n\\]"),
    *("The answer is **{}**.", "Try 77.\n### Final Answer\n{}"),
]


def score(label, response, question="What is it?"):
    return Task("math").score(row(label, question), [response])[0]


@pytest.mark.parametrize(
    ("label", "response", "wanted"),
    [
        (r"\frac{1}{2}", "So it is 0.5", 1),
        ("1/2", r"First 3, then \boxed{\frac{2}{4}}", 1),
        (r"2\sqrt{3}", r"$\sqrt{12}$", 1),
        (r"2\sqrt{3}", "2", 0),
        (r"It follows that $x = \boxed{9}$.", "9", 1),
        ("$x + 1$", "$1 + x$", 1),
        ("Half of 48 is 24.\n#### 1,072", "She sold 1072", 1),
        (18, "The answer is 18.", 1),
        (1e-05, "0.00001", 1),
        ("4", "5", 0),
        ("4", "", 0),
        # Only the final answer is judged.
        (42, r"<think>It is \boxed{42}.</think> I cannot tell.", 0),
        (42, r"<think>It is \boxed{42}. Or", 0),
        (42, r"It is \boxed{42}.</think> No: 41", 0),
        (42, r"<think>\boxed{41}</think> It is 42.", 1),
        (42, r"Is it \boxed{42}? No. Answer: 41", 0),
        (42, "Is it \\boxed{41}? No.\n**Answer:** 42", 1),
        (42, "Is it \\boxed{41}? No.\n#### 42", 1),
        (42, r"The final answer is $41$. I hope. No, \boxed{42}", 1),
        (42, r"\boxed{42} <answer>41</answer>", 0),
        (42, r"<answer>It is 42</answer> after 3 tries", 1),
        (r"2\sqrt{3}", r"\boxed{2} <answer>\sqrt{12}</answer>", 1),
        (42, "\\boxed{42}. This answer is right in 3 ways.\n#### 1. Check", 1),
        (r"2\sqrt{3}", "Answer: 2\\sqrt{3}.\nDone", 1),
        (2, r"Answer: 2\sqrt{3}", 0),
        # Numbers compare relatively.
        *((label, "4 × 10⁻⁷", 0) for label in ("0.0000001", 1e-7, "1e-7", "4", "0")),
        *((label, r"\boxed{4 \times 10^{-7}}", 0) for label in ("0.0000001", 1e-7, "10^{-7}")),
        *((1e-7, answer, 1) for answer in ("1e-7", "1 x 10^-7", "$10^{-7}$", "0.0000001")),
        ("10^{-20}", r"$\frac{2}{3} \cdot 10^{-20}$", 0),
        ("(0.0000001, 2)", "$(0.0000004, 2)$", 0),
        ("4.5e33", r"$4.5 \times 10^{33}$", 1),
        (r"\frac{1}{3}", "0.33333333", 1),
        (r"\frac{1}{3}", "0.333333", 1),
        (r"\frac{1}{3}", "0.333", 0),
        (r"\frac{1000000}{3}", "333333.33", 1),
        (1000000.0, "1000001", 0),
        (1234567.5, "1234568", 0),
        ("2^{100}", "$2^{100} + 1$", 0),
        # As AIME, AMC, MATH, OlympiadBench and Skywork-OR1 spell their labels.
        ("025", "25", 1),
        (27.0, r"\boxed{27}", 1),
        (r"10,\!080", "10080", 1),
        (r"\$18.90", "18.9", 1),
        (r"90^\circ", "90", 1),
        (r"12.5\%", "0.125", 1),
        (r"\text{Evelyn}", r"\boxed{Evelyn}", 1),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", 1),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"$\begin{pmatrix}1\\2\end{pmatrix}$", 1),
        (["$2^{n}$"], r"\boxed{2^n}", 1),
        ('["15625"]', "$15625$", 1),
        # A number's label wants the number.
        (3829907636, "53279 * 71884", 0),
        (3829907636, "I do not know 53279 * 71884.", 0),
        (3829907636, "53279 * 71884 = 3829907636", 1),
        (3829907636, "The product of 53279 and 71884 is 3,829,907,636.", 1),
        (3829907636000, "3829907636000.5", 0),
        *((42, answer, 0) for answer in ("84/2", r"\boxed{\sqrt{1764}}", "$6(7)$", "x = 6*7")),
        (15625, "$5^6$", 0),
        ("(3, 4)", "(1 + 2, 4)", 0),
        # The answer is taken whole.
        (3, "Answer: 3k+1", 0),
        (1, "Answer: 3k+1", 0),
        (4, "Answer: (3, 4)", 0),
        (r"\frac{30^\circ}{7}", "x", 0),
        (0, "Answer: 5x - 7y + 4 = 0", 0),
        (r"36^\circ", r"Answer: \$36", 0),
        (r"5 \text{ hours}", "Answer: 5 minutes", 0),
        ("-5", "Answer: −5", 1),
        (5, "Answer: −5", 0),
        (5, "It is .5", 0),
        *((5, f"The answer is {rest}", 0) for rest in ("not 5", "5 million", "less than 5", "5 x")),
        *((5, f"The answer is {rest}", 1) for rest in ("5 men.", "5 m", "5, as 2+3=5", "5!")),
        (5, "Answer: She has $5 left.", 1),
        (5, "So she has $5 left.\n\nLet me know if I can help!", 1),
        *((5, f"It is {rest}", 0) for rest in ("6 minus 5", "5 tenths", "the square root of 5")),
        (5, "Answer: 5 and a half", 0),
        (5, "She has **5** eggs after 3 days.", 1),
        (3, "She has **5** eggs after 3 days.", 0),
        (5, "It is **5** eggs or 3 eggs.", 0),
        (30, "It takes 30 minutes (0.5 hours).", 1),
        *((5, answer, 1) for answer in ('{"answer": 5}', r"\boxed{\textbf{(B)}\ 5}", "= 5")),
        # The last mark counts.
        ("B", "\\boxed{B}\nAnswer: C", 0),
        ("C", "\\boxed{B}\nAnswer: C", 1),
        (42, r"\boxed{42} or rather \boxed{42", 0),
        (42, r"\boxed{} \boxed{42}", 1),
        ("east", r"\boxed{east}. No, the answer is west.", 0),
        ("east", r"\boxed{east}. The answer is correct.", 1),
        ("east", "The direction is east.", 1),
        ("east", "It is not east.", 0),
        ("B", "Answer: B. Paris", 1),
        ("B", "The answer is option (B) 12", 1),
        ("1,-2", r"$x = \boxed{-2}$ or $x = \boxed{1}$", 1),
    ],
)
def test_verdicts(label, response, wanted):
    assert score(label, response) == wanted


@pytest.mark.parametrize(
    ("label", "wanted", "responses"),
    [
        # Decoration and units are no part of an answer.
        (18, 1, ["✅ **18**", "__Answer:__ 18", "Answer:\n- 18", "Answer - 18", "答案：18"]),
        (18, 1, ["9*2 = $<<9*2=18>>18", '{"final_answer": 18, "p": 1}', 'The answer is "18".']),
        (18, 1, [r"\boxed{\color{red}{18}}", "\\begin{align*}x &= 9+9 \\\\\n&= 18\n\\end{align*}"]),
        (18, 1, [f"Answer: {x}" for x in ("$18/day", "18 m/s", "18 m²", "18°C", "18th", "₹18")]),
        (18, 1, [r"\boxed{18 \text{ T-shirts}}", r"\boxed{\text{She makes \$18 a day.}}"]),
        (18, 1, ["9 x 2 = 18", r"\boxed{\angle ABC = 18^\circ}", "2x = 36 => x = 18"]),
        # A sentence states its result, and not what the question gave.
        (18, 1, ["He earns $18 in 2 weeks.", "Answer: Mr. Li pays $18 if he buys 16 cups."]),
        (18, 1, ["The number who do not play is 18.", "So 18 is the value of $x$."]),
        (18, 1, ["It is 18 because he lost 2.", "It is an 18-inch pipe.", "So since x is 18."]),
        (18, 0, ["He earns $5 in 18 weeks.", "It is 2 because he lost 18."]),
        (16, 0, ["Answer: He pays $18 if he buys 16 cups."]),
        (16, 1, ["Of the 20 cups, the number left is 16."]),
        # A mark that the response goes on from gives no answer.
        (18, 1, ["Answer: She has 7 eggs.\nSo she makes $18.", "Answer:\n1. Add 9.\nIt is 18."]),
        (18, 1, ["\\boxed{18}\nLet me check the answer:\n18 / 2 = 9"]),
        (18, 1, ["Answer: It is 18.\nExplanation: 18 - 9 = 9.\nSo 9 are left."]),
        (18, 0, ["The answer is 18. Wait, no. It is 17.", "If the answer is 18, x < 0. It is 17."]),
        (18, 0, ["Answer: She has 18 eggs.\nSo she makes $7.", "That is 18. Next, we take the"]),
        # A denial, a bound or a part of a quantity is not that number.
        (18, 0, ["Not 18.", "18 is wrong.", r"It is not \boxed{18}.", r"\boxed{x != 18}"]),
        (18, 0, [f"It is {x}" for x in ("over 18", "17 to 18", "1 out of 18", "2 hours 18 min")]),
        (18, 0, [f"Answer: {x}" for x in ("18 Million", "18 hundreds", "18abcd", "18 (sin x)")]),
        (1500000, 1, ["Answer: $1.5 million"]),
        (r"5 \text{ m}", 0, ["Answer: 5 miles"]),
        (r"\frac14", 1, ["1/4 or 0.25", "It is 1/4 (or 25%).", r"\boxed{{1 \over 4}}"]),
        (r"\frac{2x}{3}", 1, ["Answer: 2/3 x", r"\boxed{f'(x) = 2x/3}"]),
        ("2e - 1", 1, [r"\boxed{2e-1}"]),
        ("(1, 2)", 1, [r"\boxed{x = 1, y = 2}"]),
        ("(1, 2)", 0, [r"\boxed{y = 1, x = 2}"]),
        ("421_5", 1, ["421₅", "(421)_5"]),
        (4215, 0, ["421₅"]),
        ("ellipse", 1, ["It is an ellipse."]),
        ("C", 1, [f"Answer: {x}" for x in ("C. A rise", "C) Vitamin B", "C - Paris", "C (12)")]),
        ("C", 0, ["So C is incorrect.", "We rule out C.", "B) 1\nC) 2", "Answer: C) 1\nD) 2"]),
        ("I", 1, ["The answer is I."]),
    ],
)
def test_how_models_end_their_responses(label, wanted, responses):
    scores = Task("math").score(row(label, "There are 16 cups. How many?"), responses)
    assert dict(zip(responses, scores, strict=True)) == dict.fromkeys(responses, wanted)


# Each line is one value in several spellings, and no two lines are equal.
SPELLINGS = [
    ["3k+1", "1 + 3k", r"3 \cdot k + 1"],
    ["(7, -2)", r"\left( 7,-2 \right)", "(x, y) = (7, −2)"],
    ["(-2, 7)", "-2 < x < 7", r"x \in (-2,7)"],
    ["(-2, 7]", r"7 \ge x > -2"],
    ["7, -2", "-2 and 7", r"\{7, -2\}", r"x = 7 \text{ or } x = -2"],
    [r"(-\infty, 2) \cup (3, \infty)", "(3, ∞) ∪ (-∞, 2)", "x < 2 or x > 3"],
    ["B", "(B)", r"\text{(B)}", r"\textbf{B}"],
    ["C"],
    ["12 500", "12500", "12,500", r"12\,500", r"\$12{,}500.00", "1.25e4"],
    ["512", r"512 \text{ cm}^2", "512 square centimeters"],
    ["2 1/2", "2.5", r"2\frac12", r"\dfrac{5}{2}", "2½", "5/2"],
    ["1.5"],
    ["21/2"],
    [r"\frac{1}{23}"],
    [r"\frac{1}{3}", r"0.\overline{3}"],
    ["east", r"\text{East}"],
    ["seat"],
    ["1/2006!", r"\frac{1}{2006 \cdot 2005!}"],
    ["1/2004!"],
    ["52_8", "52_{8}"],
    ["52_9"],
    ["52"],
    ["2^{2009}", r"2 \cdot 4^{1004}"],
    ["2^{2009} - 1"],
    [r"1 \pm \sqrt{19}", "1 - sqrt(19), 1 + √19"],
    [r"\frac{\sqrt3}{3}", r"1/\sqrt{3}", r"\tan 30^\circ", "3^{-1/2}"],
    [r"\sqrt[3]{-2}", "-2^{1/3}"],
    ["6 - 5i", "-5i + 6", r"6 - 5\mathrm{i}"],
    [r"\cot x", r"\frac{\cos x}{\sin x}", "1/tan(x)"],
    [r"\log_2 3", r"\frac{\ln 3}{\ln 2}"],
    [r"\binom{n}{2}", "n(n-1)/2", r"\frac{n^2 - n}{2}"],
    [r"\lfloor n/2 \rfloor"],
    [r"\lceil n/2 \rceil"],
    ["|x|", r"\sqrt{x^2}"],
    ["x"],
    ["3R^2", "3R²", "3*R**2"],
    ["3r^2"],
    ["y = 2x + 3", "2x - y + 3 = 0", "2y = 4x + 6"],
    ["y < 2x + 3", "2x + 3 > y"],
    ["y > 2x + 3"],
    [r"\begin{pmatrix} 1/5 \\ -2 \end{pmatrix}", r"\begin{bmatrix}0.2\\-2\\\end{bmatrix}"],
    [r"\begin{pmatrix} 1/5 & -2 \end{pmatrix}"],
    [r"\sum_{k=1}^{n} k^k", r"\sum_{k=1}^n k^{k}"],
    [r"4:30 \text{ p.m.}"],
    [r"4:30 \text{ a.m.}"],
]


@pytest.mark.parametrize("spellings", SPELLINGS, ids=lambda spellings: spellings[0])
def test_every_spelling_and_mark_of_a_value_scores_and_no_other_value_does(spellings):
    def paid(label, responses):
        scores = Task("math").score(row(label), responses)
        return [response for response, score in zip(responses, scores, strict=True) if score]

    right = [mark.format(answer) for answer in spellings for mark in MARKS]
    others = [answer for other in SPELLINGS if other is not spellings for answer in other]
    wrong = [MARKS[at % len(MARKS)].format(answer) for at, answer in enumerate(others)]
    for label in spellings:
        assert paid(label, right + wrong) == right, label


@pytest.mark.parametrize(
    "response",
    [
        *("Both {} and {}", "{} or {}", "{}, {}", "{} {}", "Answer: {} or {}", "#### {} / {}"),
        *(r"\boxed{{{}}} or \boxed{{{}}}", r"\boxed{{{}}} \boxed{{{}}}", r"\boxed{{{}, {}}}"),
        *("The answer is {}, or maybe {}.", "It is {} apples or {} apples.", "Answer: {}. Or {}."),
        *(r"\boxed{{{} \text{{ or }} {}}}", "<answer>{} and {}</answer>", "Answer: ({}) ({})"),
        *("\\boxed{{{}}}\n\\boxed{{{}}}", r"\boxed{{{}}} or maybe \boxed{{{}}}", "Answer: {} = {}"),
        "<answer>{}</answer> <answer>{}</answer>",
        *("The answer is {}, or the answer is {}.", "It could be {}, it could be {}."),
        *("Answer: {} (maybe {})", "Answer: {}, it might be {}", "It is {} if odd and {} if not"),
    ],
)
@pytest.mark.parametrize("options", [("94", "91"), ("A", "B"), ("east", "west")])
def test_several_options_at_once_do_not_pay(response, options):
    assert [score(label, response.format(*options)) for label in options] == [0, 0]


@pytest.mark.parametrize(
    "response",
    [r"\boxed{{{}}} or {}", "Answer: {}\nAlternatively, {}.", "Answer:\n{}\n{}", "{}\n{}"],
)
def test_a_second_guess_after_the_answer_does_not_pay(response):
    assert [score(label, response.format(94, 91)) for label in (94, 91)] == [0, 0]
    assert score(94, response.format(94, 94)) == 1


@pytest.mark.parametrize(
    ("question", "formula", "label"),
    [
        (r"Simplify $\sqrt{12}$.", r"\sqrt{12}", r"2\sqrt{3}"),
        ("Expand (x+1)^2.", "(x + 1)^{2}", "x^2+2x+1"),
        ("Reduce 6/8.", "6/8", r"\frac34"),
        ("Solve 2x - 5 = 5.", "2x - 5 = 5", "5"),
        ("Which is larger, 91 or 94?", "91 or 94", "94"),
        ("Multiply 1 by 7.", "1 * 7", "7"),
    ],
)
def test_the_question_again_does_not_pay(question, formula, label):
    responses = [question, formula, rf"\boxed{{{formula}}}", label]
    assert Task("math").score(row(label, question), responses) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "answer",
    [
        *("9^9^9^9", "9^{9^{9^{9}}}", "(1, 9^{9^{9^9}})", "99999999!", "9!!!!!!", "1e999999999"),
        *(r"\binom{10^{9}}{10^{8}}", r"\exp(\exp(\exp(99)))", r"\sin(10^{9999})", "(x+y)^{99999}"),
        *(r"\sqrt[10^{-99}]{9}", "1/0", r"\infty - \infty", r"\lfloor i \rfloor", "\x1b[2J" * 99),
        *(piece * 300 for piece in ("(", "{", "-", "|", "9^", r"\{±", r"\ln", r"\sqrt", "3^9999+")),
        *(
            piece * 20_000
            for piece in ("9", " ", r"\boxed{1}", "answer is ", "1, ", "$", "#", "a ")
        ),
    ],
    ids=lambda answer: repr(answer[:20]),
)
def test_the_work_on_any_answer_is_bounded(answer):
    responses = [mark.format(answer) for mark in ("{}", r"\boxed{{{}}}", "Answer: {}")]
    assert Task("math").score(row("x + 2"), responses) == [0, 0, 0]


def test_no_jumble_of_mathematics_raises():
    draw, pieces = random.Random(0), [piece for line in SPELLINGS for piece in line]
    pieces += [*"()[]{}^_!|=<,+-/%°±&0.", r"\frac", r"\sqrt", r"\log", r"\infty", r"\binom"] * 4
    for _ in range(500):
        label, answer = ("".join(draw.choices(pieces, k=draw.randint(1, 4))) for _ in "ab")
        assert score(f"1{label}", answer) in (0, 1)
        assert score(draw.choice(SPELLINGS)[0], answer) in (0, 1)


def test_random_expressions_are_judged_as_sympy_judges_them():
    sympy, draw = pytest.importorskip("sympy"), random.Random(0)
    x, y = sympy.symbols("x y")
    leaves = [x, y, sympy.pi, sympy.sqrt(2), sympy.I, sympy.sin(x), sympy.Rational(2, 3), 5 + x]
    for _ in range(40):
        a, b, c, d = draw.sample(leaves, 4)
        value = (a + b) ** draw.randint(1, 3) * c / d
        label, same, other = map(sympy.latex, (value, value.expand(), value.expand() + a / 1000))
        assert [score(label, rf"\boxed{{{one}}}") for one in (same, other)] == [1, 0], label


def test_no_clock_is_set(monkeypatch):
    monkeypatch.delattr("signal.alarm")
    assert score(r"2\sqrt{3}", r"$\sqrt{12}$") == 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, r"2\sqrt{3}", r"$\sqrt{12}$").result() == 1


def test_a_label_without_an_answer_is_refused():
    with pytest.raises(InputError, match=r"^p\.jsonl:12: .*holds an answer"):
        Task("math").check([row("Half of 48 is\n#### ")])


def test_an_answer_reaches_no_terminal(capfd, caplog):
    assert score("x + 2", "\\boxed{\x1b[2J" + "(" * 40 + "x" + ")" * 40 + "}") == 0
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")
