import melrl


class Reach(melrl.Environment):
    """The model adds 1, 2 or 3 to a total, and must land on the problem's answer."""

    def reset(self, problem):
        self.total, self.target = 0, int(problem.answer)
        return f"The total is 0. Add 1, 2 or 3 each turn to reach {self.target}. Reply with one number."

    def step(self, reply):
        if reply.strip() not in ("1", "2", "3"):
            return "Reply with 1, 2 or 3."
        self.total += int(reply)
        if self.total < self.target:
            return f"The total is {self.total}."
        if self.total > self.target:
            return melrl.Verdict(melrl.Status.WRONG, 0.0, feedback=f"{self.total} is too much.")
        return melrl.Verdict(melrl.Status.RIGHT, 1.0)
