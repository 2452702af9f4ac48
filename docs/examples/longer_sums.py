import melrl


class LongerSums(melrl.Curriculum):
    def __init__(self):
        self.terms = 2

    def draw(self, count, random):
        sums = [[random.randrange(100) for _ in range(self.terms)] for _ in range(count)]
        return [melrl.Problem(str(each), f"What is {' + '.join(map(str, each))}?", str(sum(each))) for each in sums]

    def observe(self, groups):
        right = [completion.correct for group in groups for completion in group.completions]
        self.terms += sum(right) > 0.6 * len(right)

    def metrics(self):
        return {"terms": self.terms}
