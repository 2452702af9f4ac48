from datasets import Dataset

import melrl

rows = [{"prompt": [{"role": "user", "content": f"What is {n} + 7?"}], "solution": str(n + 7)} for n in range(200)]
dataset = Dataset.from_list(rows)


def accuracy(completions, solution, **kwargs):
    return [float(gold in reply[0]["content"].split()) for reply, gold in zip(completions, solution, strict=True)]


def brevity(completion_ids, **kwargs):
    return [-len(ids) / 100 for ids in completion_ids]


model = melrl.PolicyModule("HuggingFaceTB/SmolLM2-135M-Instruct", melrl.GRPO(), optimizer=melrl.Optimization(1e-4))
data = melrl.RolloutDataModule(dataset, reward=[accuracy, brevity], problems_per_step=4, max_new_tokens=16)
melrl.Trainer(max_steps=2).fit(model, data)
