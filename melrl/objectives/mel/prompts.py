"""MEL's default prompts. A `{name}` is replaced by its text, and any other brace stays as it is."""

ANALYSIS = """\
You are reviewing two of your own attempts at one problem. One reached the right final answer and one did not. \
Only the final answers were checked, so either attempt may hold faulty steps. Read each, compare them, and write \
three short sections under these headings:

Bifurcation point: the first step at which the wrong attempt leaves a sound path.
Critique: the root cause of that mistake, what the right attempt did instead, and the principle that corrects it.
Heuristic: one rule of the form "When ..., do ..." for problems of this kind. It must hold none of this problem's \
numbers, and not its answer.

Problem:
{question}

Wrong attempt:
{wrong}

Right attempt:
{right}"""

REPLAY = """\
You studied this kind of problem earlier, and noted:
{experience}

Now solve the problem below from the start, in full.

{prompt}"""

# A title, a colon, and the opening words that the model continues.
HEADINGS = (
    "Bifurcation point: The wrong attempt goes astray when",
    "Critique: The cause of the mistake is",
    "Heuristic: When",
)
